"""Writing one ONNX node from traced code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...decompositions.form import untraced


def onnx_operator(name: str, compute: Callable[[], Tensor], *inputs: Tensor | None, **attributes: Any) -> Tensor:
    """Makes TorchScript write one ONNX node, for a rewrite to take up. Attribute names end in _i, _f or _s."""

    class Operator(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *_: Any) -> Tensor:
            with untraced():
                return compute()

        @staticmethod
        def symbolic(graph: Any, *values: Any) -> Any:
            absent = functools.cache(lambda: graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor()))
            return graph.op(name, *(absent() if value is None else value for value in values), **attributes)

    return Operator.apply(*inputs)
