"""The one interface between execution and the library that owns the tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from .._core.arrays import Array, Shape

Tensor = Any
ALIGNMENT = 256


class Memory(Protocol):
    """Tensors on one device. They have `shape` and `dtype` attributes, and dtypes are otherwise passed by name."""

    def dtype_name(self, tensor: Tensor) -> str: ...

    def stream(self) -> int:
        """The handle of the calling thread's current stream, on which all other methods work."""

    def empty(self, shape: Shape, dtype: str) -> Tensor: ...

    def empty_like(self, buffer: Tensor) -> Tensor: ...

    def buffer(self, shape: Shape, dtype: str) -> Tensor:
        """Like `empty`, for a tensor that is kept across calls."""

    def random_integers(self, shape: Shape, end: int) -> Tensor: ...

    def pointer(self, tensor: Tensor) -> int: ...

    def addresses(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[int, ...]:
        """Equal for two calls of the same shapes only if they read and write the same bytes in the same way."""

    def is_usable(self, tensor: Tensor, dtype: str) -> bool:
        """Whether the tensor is on this device, of this type, dense, and aligned as TensorRT needs."""

    def prepare(self, tensor: Tensor, dtype: str) -> Tensor:
        """The tensor if it is usable, or else a copy that is."""

    def copy_into(self, target: Tensor, source: Tensor) -> None: ...

    def copy_all(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Like `copy_into` for each pair. A model's state can have hundreds."""

    def view(self, raw: Tensor, shape: Shape, dtype: str) -> Tensor:
        """The first bytes of a uint8 tensor, as a tensor of this shape and type."""

    def to_host(self, tensor: Tensor) -> Array: ...

    def from_host(self, array: Array) -> Tensor: ...
