"""Every rewrite. Of those that match a node, the first is used."""

from __future__ import annotations

from collections.abc import Callable

from .._tensorrt import Flavour
from ..errors import InputError
from . import batch_norm, control_flow
from .form import Apply, Rewrite, rewrite

REWRITES: list[Rewrite] = [
    batch_norm.batch_norm_into_conv,
    control_flow.if_of_two_ranks,
    control_flow.squeeze_without_axes,
    control_flow.bounded_loop,
]

_registered: list[Rewrite] = []


def register_rewrite(*operators: str) -> Callable[[Apply], Apply]:
    """Applies the decorated function, `(node, ops)`, to each ONNX node of these operators in every later build.

    It returns the values that replace the node's outputs, written with `ops`, or None to leave the node.
    """
    if not operators or not all(isinstance(operator, str) for operator in operators):
        raise InputError('Name the ONNX operators to match: @register_rewrite("Det").')

    def register(apply: Apply) -> Apply:
        _registered.insert(0, rewrite(*operators)(apply))
        return apply

    return register


def rewrites_for(flavour: Flavour | None) -> list[Rewrite]:
    needed = (each for each in REWRITES if each.lacking is None or flavour is None or each.lacking in flavour.lacks)
    return [*_registered, *needed]
