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


@replaces(torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
def announced(*_: Any, **__: Any) -> Any:
    raise TakesGradients


def _convolution_backward(
    gradient: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, bias: Any, *rest: Any
) -> Any:
    """The input's gradient is the opposite convolution. The weights' stays as it is, and goes if nothing reads it."""
    transposed, groups, wanted = rest[3], rest[5], rest[6]
    stride, padding, dilation = (list(each) * (input.dim() - 2) if len(each) == 1 else each for each in rest[:3])
    aten = torch.ops.aten
    if not wanted[0]:
        return NotImplemented
    others = aten.convolution_backward(gradient, input, weight, bias, *rest[:-1], [False, *wanted[1:]])[1:]
    nothing = [0] * len(stride)
    # How many of the input's last elements a stride passes over depends on its size. So all are computed, and then cut.
    spare = nothing if transposed else [step - 1 for step in stride]
    result = aten.convolution(gradient, weight, None, stride, padding, dilation, not transposed, spare, groups)
    for axis in range(2, input.dim()):  # A view would leave strides on which torch.export guards.
        result = result.index_select(axis, torch.arange(input.shape[axis], device=input.device))
    return result, *others


def with_backward_passes(run: Run, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Records the run below autograd, where a backward pass is plain operators, and replays that for torch.export.

    Both see the same symbolic sizes, so whatever the run assumes of them is still noted.
    """
    backward: Any = {each: form for each, form in decomposition_table.items() if "backward" in each.name()}
    backward[torch.ops.aten.convolution_backward.default] = _convolution_backward
    with disable_proxy_modes_tracing():
        recorded = make_fx(run, decomposition_table=backward)(*tensors)
    recorded.graph.eliminate_dead_code()
    recorded.recompile()
    return recorded(*tensors)  # type: ignore[no-any-return]
