"""The operators with which a mixture of experts sends each token to its experts."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import both, replaces

_GROUPED = [getattr(owner, name) for owner, name in ((torch, "_grouped_mm"), (F, "grouped_mm")) if hasattr(owner, name)]


@replaces(*_GROUPED, "aten::_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(
    rows: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Multiplies all rows by every group's matrix, and keeps for each row the result of its own group.

    That is more arithmetic, but no size depends on the data, so the engine never waits for one.
    """
    if offs is None or bias is not None or (rows.dim(), weights.dim()) != (2, 3):
        return NotImplemented
    places = torch.arange(rows.shape[0], device=rows.device)
    groups = (places[:, None] >= offs[:-1]).sum(1)
    results = (rows @ weights).flatten(0, 1)
    return results.index_select(0, groups * rows.shape[0] + places).to(out_dtype or rows.dtype)


@replaces(*both("histc"))
def histogram(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """Only for given bounds. The last bin includes its upper edge."""
    if not min < max:
        return NotImplemented
    values = input.reshape(-1, 1).float()
    places = ((values - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    inside = (values >= min) & (values <= max)
    return ((places == torch.arange(bins, device=input.device)) & inside).sum(0).to(input.dtype)
