"""The values of a model's attributes as named tensors and numbers, and the layout that holds them."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.pytorch.snapshot import fields_of

NUMBERS = (int, float)
_SYMBOLS = (torch.SymInt, torch.SymFloat)
_DEPTH = 4


def _items(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if isinstance(value, (list, tuple, deque)) else fields_of(value)


def mapped(value: Any, name: str, change: Callable[[str, Any], Any], depth: int = _DEPTH) -> Any:
    """A copy of the containers and objects in a value, with `change(name, leaf)` in place of each leaf."""
    items = _items(value) if depth else None
    if items is None:
        return change(name, value.copy() if isinstance(value, np.ndarray) or type(value) is set else value)
    new = {key: mapped(item, f"{name}.{key}", change, depth - 1) for key, item in list(items.items())}
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(new.values())
    twin = copy.copy(value)
    target: Any = twin if isinstance(value, (dict, list, deque)) else fields_of(twin)
    for key, item in new.items():
        target[key] = item
    return twin


def leaves(value: Any, name: str, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    """An empty container gives its type, so that it differs from one of another type, and from nothing."""
    items = _items(value) if depth else None
    if not items:
        yield name, value if items is None else type(value)
    for key, item in items.items() if items else ():
        yield from leaves(item, f"{name}.{key}", depth - 1)


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
    equal = a == b
    return bool(equal if isinstance(equal, bool) else getattr(equal, "all", lambda: False)())


def differing(a: Mapping[str, Any], b: Mapping[str, Any]) -> set[str]:
    """The names of the leaves that differ, or that only one side has."""
    return {name for name in {*a, *b} if name not in a or name not in b or not is_same(a[name], b[name])}


def fits(layout: Mapping[str, Any], found: Mapping[str, Any], counters: Container[str], is_traced: bool) -> bool:
    """Whether two sets of leaves differ only in tensors and counters. A traced counter is a tensor or a symbol."""

    def fit(name: str, wanted: Any, leaf: Any) -> bool:
        if isinstance(wanted, Tensor):
            return isinstance(leaf, Tensor) and (leaf.dim(), leaf.dtype) == (wanted.dim(), wanted.dtype)
        if name in counters and type(wanted) in NUMBERS:
            is_stand_in = isinstance(leaf, _SYMBOLS) or (isinstance(leaf, Tensor) and leaf.dim() == 0)
            return type(leaf) is type(wanted) or (is_traced and is_stand_in)
        return is_same(wanted, leaf) or (is_traced and isinstance(leaf, (Tensor, *_SYMBOLS)) and bool(leaf == wanted))

    return layout.keys() == found.keys() and all(fit(name, layout[name], found[name]) for name in layout)
