"""NumPy arrays on the host, for a graph that runs on ONNX Runtime."""

from __future__ import annotations

import contextlib

import numpy as np

from .._core.arrays import Array


class NumpyMemory:
    call = contextlib.nullcontext

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def dtype_name(self, tensor: Array) -> str:
        return tensor.dtype.name

    def to_host(self, tensor: Array) -> Array:
        return tensor

    def from_host(self, array: Array) -> Array:
        return np.array(array)
