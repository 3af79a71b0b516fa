"""Memory and streams from PyTorch's allocator."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from ..._core.arrays import DTYPES, Array, Shape, numpy_dtype
from ...errors import InputError
from ..memory import ALIGNMENT

_FEW = 3
_SMALL = 1 << 18  # Bytes. The copy of a larger tensor is not bound by its launch.
TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(tensor: torch.Tensor) -> Array:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise InputError(
            "The call has a sparse, nested or meta tensor, but engines work on ordinary dense tensors. Convert "
            "a sparse one with to_dense(), and pad a nested one."
        )
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().cpu().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy(force=True)


def from_numpy(array: Array) -> torch.Tensor:
    """A copy, on the CPU."""
    copy = np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)


class TorchMemory:
    dtype_name = staticmethod(dtype_name)
    to_host = staticmethod(to_numpy)
    empty_like = staticmethod(torch.empty_like)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=self.device)

    def buffer(self, shape: Shape, dtype: str) -> torch.Tensor:
        with torch.inference_mode(False):  # An inference tensor could not be written by a later call outside that mode.
            return self.empty(shape, dtype)

    def random_integers(self, shape: Shape, end: int) -> torch.Tensor:
        return torch.randint(end, shape, device=self.device)

    def pointer(self, tensor: torch.Tensor) -> int:
        return tensor.data_ptr()

    def addresses(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> tuple[int, ...]:
        found = [tensor.data_ptr() if tensor.is_contiguous() and not tensor.is_neg() else -1 for tensor in inputs]
        return (*found, *map(torch.Tensor.data_ptr, outputs))

    def is_usable(self, tensor: torch.Tensor, dtype: str) -> bool:
        alike = tensor.device == self.device and tensor.dtype == TORCH_DTYPES[dtype] and not tensor.is_neg()
        return alike and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0

    def prepare(self, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
        return tensor if self.is_usable(tensor, dtype) else self.empty(tensor.shape, dtype).copy_(tensor)

    def copy_into(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def copy_all(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        groups: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for target, source in zip(targets, sources, strict=True):
            is_alike = len(targets) > _FEW and source.dtype == target.dtype and source.device == target.device
            if not is_alike or source.nbytes > _SMALL or source.is_neg() or source.requires_grad:
                target.copy_(source)
            elif source.nbytes:
                groups.setdefault(target.dtype, []).append((target, source))
        for pairs in groups.values():  # One kernel for each type.
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])

    def view(self, raw: torch.Tensor, shape: Shape, dtype: str) -> torch.Tensor:
        kind = TORCH_DTYPES[dtype]
        return raw[: math.prod(shape) * kind.itemsize].view(kind).view(shape)

    def from_host(self, array: Array) -> torch.Tensor:
        return from_numpy(array).to(self.device)
