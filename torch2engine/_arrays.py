"""Element types by name, and arrays at rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ._spool import Chunk, Spool

Array = NDArray[Any]
Calls = Sequence[Sequence[Array]]
Shape = tuple[int, ...]

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = (*FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64")


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(array: Array) -> bool:
    return array.dtype.name in FLOATS


@dataclass(frozen=True)
class StoredArray:
    """An array whose bytes are in a spool."""

    dtype: str
    shape: Shape
    data: Chunk

    @classmethod
    def of(cls, array: Array, spool: Spool) -> StoredArray:
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return cls(array.dtype.name, array.shape, spool.add([raw.data]))

    def read(self) -> Array:
        return np.frombuffer(self.data.read(), numpy_dtype(self.dtype)).reshape(self.shape)
