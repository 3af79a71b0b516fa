"""Element types by name, and stored arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .storage.spool import Bytes, InMemory, Spool

Array = NDArray[Any]
Calls = Sequence[Sequence[Array]]
Shape = tuple[int, ...]

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = (*FLOATS, "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def is_shape(sizes: Sequence[Any]) -> bool:
    """Whether sizes that were read from a file are a plausible shape."""
    return len(sizes) <= 64 and all(type(size) is int and 0 <= size < 2**40 for size in sizes)


def is_float(array: Array) -> bool:
    return array.dtype.name in FLOATS


@dataclass(frozen=True)
class StoredArray:
    """An array whose bytes are stored elsewhere, usually in a spool."""

    dtype: str
    shape: Shape
    data: Bytes

    @classmethod
    def of(cls, array: Array, spool: Spool | None) -> StoredArray:
        """Without a spool, the array itself is kept."""
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return cls(array.dtype.name, array.shape, InMemory(raw.data) if spool is None else spool.add([raw.data]))

    def read(self) -> Array:
        return np.frombuffer(self.data.read(), numpy_dtype(self.dtype)).reshape(self.shape)

    def mapped(self) -> Array:
        """Like `read`, but a large array stays in its file, and is paged in as it is used."""
        return np.frombuffer(self.data.mapped(), numpy_dtype(self.dtype)).reshape(self.shape)
