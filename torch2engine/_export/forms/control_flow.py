"""Letting `torch.cond` and `torch.while_loop` run while this library watches a model's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from torch._C._dynamo.eval_frame import reset_code
from torch._higher_order_ops.cond import cond, cond_op
from torch._higher_order_ops.while_loop import while_loop, while_loop_op
from torch.utils._python_dispatch import TorchDispatchMode

Function = Callable[..., Any]


def _compile_again(function: Function) -> None:
    """torch 2.11 never again compiles code that has once run under a dispatch mode. The user's next call would fail."""
    for each in function.__code__.co_consts:
        if isinstance(each, CodeType):
            reset_code(each)


def _cond(mode: TorchDispatchMode, predicate: Any, yes: Function, no: Function, operands: Sequence[Any]) -> Any:
    _compile_again(cond)
    with mode:
        return (yes if predicate else no)(*operands)


def _while_loop(
    mode: TorchDispatchMode, goes_on: Function, body: Function, state: Sequence[Any], others: Sequence[Any]
) -> Any:
    _compile_again(while_loop)
    with mode:
        while goes_on(*state, *others):
            state = body(*state, *others)
        return tuple(state)


def descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from descendants(child)


def allow_control_flow() -> None:
    """torch wants a rule for each such operator and each dispatch mode. Ours run it as Python, and so see inside."""
    for kind in descendants(TorchDispatchMode):
        for operator, rule in ((cond_op, _cond), (while_loop_op, _while_loop)):
            if kind.__module__.startswith("torch2engine.") and kind not in operator.python_key_table:
                operator.py_impl(kind)(rule)
