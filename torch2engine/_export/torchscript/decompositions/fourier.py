"""The Fourier transform as one ONNX node."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...decompositions import fourier
from ...decompositions.form import replaces, size_tensor
from .operators import onnx_operator


@replaces(fourier.dft)
def dft(parts: Tensor, length: Any, axis: int, inverse: bool, onesided: bool) -> Tensor:
    return onnx_operator(
        "DFT",
        lambda: fourier.dft(parts, length, axis, inverse, onesided),
        *(parts, size_tensor(length), torch.tensor(axis)),
        inverse_i=int(inverse),
        onesided_i=int(onesided),
    )
