"""The one interface between execution and the library that owns the tensors."""

from __future__ import annotations

from typing import Any, Protocol

from .._arrays import Array, Shape

Tensor = Any


class Memory(Protocol):
    """Tensors on one device. They have `shape` and `dtype` attributes, and dtypes are otherwise passed by name."""

    def dtype_name(self, tensor: Tensor) -> str: ...

    def stream(self) -> int:
        """The handle of the calling thread's current stream, on which all other methods work."""

    def empty(self, shape: Shape, dtype: str) -> Tensor: ...

    def buffer(self, shape: Shape, dtype: str) -> Tensor:
        """Like `empty`, for a tensor that is kept across calls."""

    def random_integers(self, shape: Shape, end: int) -> Tensor: ...

    def pointer(self, tensor: Tensor) -> int: ...

    def prepare(self, tensor: Tensor, dtype: str) -> Tensor:
        """The tensor, or a copy: on this device, of this type, dense and aligned as TensorRT needs."""

    def copy_into(self, target: Tensor, source: Tensor) -> None: ...

    def copy_of(self, tensor: Tensor, dtype: str) -> Tensor: ...

    def view(self, raw: Tensor, shape: Shape, dtype: str) -> Tensor:
        """The first bytes of a uint8 tensor, as a tensor of this shape and type."""

    def to_host(self, tensor: Tensor) -> Array: ...

    def from_host(self, array: Array) -> Tensor: ...
