"""A model that takes gradients as it runs, such as forces from an energy.

torch.export records operators before autograd sees them, so it never meets the tensors that a backward pass reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx

from ..decompositions.form import replaces

Run = Callable[..., Sequence[torch.Tensor]]


class TakesGradients(BaseException):
    """Not an Exception, so that the exporter's own handlers let it through."""


@replaces(torch.autograd.grad)
def announced(*_: Any, **__: Any) -> Any:
    raise TakesGradients


def with_backward_passes(run: Run, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Records the run below autograd, where a backward pass is plain operators, and replays that for torch.export.

    Both see the same symbolic sizes, so whatever the run assumes of them is still noted.
    """
    backward: Any = {each: form for each, form in decomposition_table.items() if "backward" in each.name()}
    with disable_proxy_modes_tracing():
        recorded = make_fx(run, decomposition_table=backward)(*tensors)
    recorded.graph.eliminate_dead_code()
    recorded.recompile()
    return recorded(*tensors)  # type: ignore[no-any-return]
