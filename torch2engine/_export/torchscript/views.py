"""Keeping a tensor and its views in step while TorchScript traces.

The tracer takes a view for a copy. It follows a write only through indexing on the same line of source.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..decompositions.form import untraced
from .decompositions.rearranging import gathered_diagonal

_CORE: Any = torch._C
_LINK = "_t2e_view"
_IN_ORDER = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "detach"}
_SIZES = (Tensor.size, Tensor.dim, Tensor.shape.__get__)  # type: ignore[attr-defined]


@dataclass
class _Link:
    """How a view came from its parent. `version` counts the writes to their memory that its trace has seen."""

    parent: Tensor
    name: str
    arguments: Sequence[Any]
    take: Callable[[Tensor], Tensor]
    version: int
    layout: object


def _layout(*tensors: Tensor) -> object:
    with untraced():
        return [(tensor.shape, tensor.stride()) for tensor in tensors]


def _link(view: Tensor) -> _Link | None:
    """None also once the view or its parent was reshaped in place."""
    link: _Link | None = getattr(view, _LINK, None)
    return link if link is not None and link.layout == _layout(view, link.parent) else None


def _root(tensor: Tensor) -> Tensor:
    while link := _link(tensor):
        tensor = link.parent
    return tensor


def _trace_as(tensor: Tensor, other: Tensor) -> None:
    _CORE._set_value_trace(tensor, _CORE._get_value_trace(other))


def _cut_loose(view: Tensor) -> None:
    """Before a write, so that the exporter does not pass it on to the parent as well."""
    if _link(view):
        _trace_as(view, view.clone())


def _copy(target: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
    """The exporter has `copy_` only as a part of an assignment."""
    values = torch.as_tensor(other, dtype=target.dtype, device=target.device).expand_as(target).clone()
    with untraced():
        target.copy_(values)
    _trace_as(target, values)
    return target


def _diagonal(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The exporter multiplies by an identity matrix, which turns integers to floats and spreads infinities."""
    with untraced():
        view = input.diagonal(*args, **kwargs)
    _trace_as(view, gathered_diagonal(input, *args, **kwargs))
    return view


def _refresh(view: Tensor) -> None:
    if (link := _link(view)) and link.version != view._version:
        _refresh(link.parent)
        _trace_as(view, link.take(link.parent))
        link.version = view._version


def _write_back(view: Tensor) -> None:
    """Repeats on each parent what was written to the view. Their memory has it already; their traces do not."""
    while link := _link(view):
        parent, values = link.parent, view.clone()
        if link.name == "__getitem__" and not any(part is None for part in tree_leaves(link.arguments)):
            _cut_loose(parent)
            parent[link.arguments[0]] = values
        else:
            if link.name not in _IN_ORDER:
                places = link.take(torch.arange(parent.numel(), device=parent.device).reshape(parent.shape))
                values = parent.reshape(-1).scatter(0, places.reshape(-1), values.reshape(-1))
            _trace_as(parent, values.reshape(parent.shape))
        view = parent


class Views(TorchFunctionMode):
    """A write to a view reaches its parents when one of the family is next used, and most never are."""

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.jit.is_tracing() or func in _SIZES:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        func = _diagonal if name == "diagonal" else func
        if name == "__setitem__":
            self._skip_own_write_back(*args)
        for operand in tree_leaves((args, kwargs)):
            if isinstance(operand, Tensor):
                self._bring_up_to_date(operand)
        first = kwargs.get("out", args[0] if args else None)
        if not isinstance(first, Tensor) or first.is_inference():
            return func(*args, **kwargs)
        version = first._version
        if _may_write(name, kwargs):
            _cut_loose(first)
        result = (_copy if name == "copy_" else func)(*args, **kwargs)
        if first._version == version:
            _note_views(result, func, args, kwargs)
        elif link := _link(first):
            link.version = first._version
            self._written[id(_root(first))] = first
        return result

    def _skip_own_write_back(self, parent: Tensor, index: Any, value: Any) -> None:
        """`x[i] += 1` ends with the very assignment that would be repeated."""
        link = _link(value) if isinstance(value, Tensor) else None
        if link is None or link.parent is not parent or self._written.get(id(_root(parent))) is not value:
            return
        if link.name == "__getitem__" and link.arguments[0] is index:
            del self._written[id(_root(parent))]
            if above := _link(parent):
                above.version = parent._version

    def _bring_up_to_date(self, tensor: Tensor) -> None:
        key = id(_root(tensor))
        if self._written.get(key, tensor) is not tensor:
            _write_back(self._written.pop(key))
        _refresh(tensor)


def _may_write(name: str, kwargs: dict[str, Any]) -> bool:
    in_place = name.startswith("__i") or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return in_place or "out" in kwargs or bool(kwargs.get("inplace"))


def _note_views(result: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    parent, rest, several = args[0], args[1:], isinstance(result, (tuple, list))
    for index, view in enumerate(result if several else [result]):
        if isinstance(view, Tensor) and view is not parent and _CORE._is_alias_of(view, parent):

            def take(source: Tensor, index: int = index) -> Tensor:
                taken = func(source, *rest, **kwargs)
                return taken[index] if several else taken

            setattr(view, _LINK, _Link(parent, func.__name__, rest, take, view._version, _layout(view, parent)))
