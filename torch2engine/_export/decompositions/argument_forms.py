"""Calls that the exporters translate only in their usual form: with a batch axis, or in float32."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .form import Decomposition, both, replaces


def _unbatched(function: Any, rank: int) -> Decomposition:
    def pool(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        """PyTorch pools a single image too, but ONNX's operators need a batch axis."""
        if input.dim() != rank + 1:
            return NotImplemented
        result = function(input[None], *args, **kwargs)
        return tuple(each[0] for each in result) if isinstance(result, tuple) else result[0]

    return replaces(function)(pool)


UNBATCHED_POOLS = [_unbatched(getattr(F, f"{kind}_pool{rank}d"), rank) for kind in ("max", "avg") for rank in (1, 2, 3)]


@replaces(*both("addcmul"))
def add_scaled_product(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    """TorchScript makes `value` a float32, which turns the rest of a 16-bit model into float32."""
    product = tensor1 * tensor2
    return input + (product if isinstance(value, int) and value == 1 else product * value)
