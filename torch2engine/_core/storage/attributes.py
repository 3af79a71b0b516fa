"""What a file keeps of a model's public attributes."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..calls import structure

_MOST_ITEMS = 50_000  # In one attribute. A larger one is not saved.
_TALKS = frozenset({"logger", "logging", "print"})


def talks(getter: Any) -> bool:
    """Whether a property's code logs or prints. Such a one is not read unasked."""
    return bool(_TALKS.intersection(getattr(getattr(getter, "__code__", None), "co_names", ())))


def plain_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are plain data, or objects of plain data.

    A private field may hold a user's path, so it becomes None. It must still exist, as libraries read their own.
    """

    def public(tree: structure.Tree) -> structure.Tree:
        children = (
            structure.Tree("value", child.path, None) if tree.kind == "object" and key[0] == "_" else public(child)
            for key, child in zip(tree.keys, tree.children, strict=True)
        )
        return replace(tree, children=tuple(children))

    found = {}
    for name, value in attributes.items():
        tree = public(structure.describe(value, name, lambda _: False))
        leaves = [each.value for each in tree.walk() if each.kind == "value"]
        if len(leaves) <= _MOST_ITEMS and all(map(_is_plain, leaves)):
            found[name] = structure.to_json(_with_properties(tree, value) if tree.kind == "object" else tree)
    return found


def _with_properties(tree: structure.Tree, value: Any) -> structure.Tree:
    """The object loads without its class, so the numbers that the class computes, like `num_labels`, become fields."""
    for name, member in inspect.getmembers_static(type(value), lambda member: isinstance(member, property)):
        if name[0] != "_" and name not in tree.keys and not talks(member.fget):
            with contextlib.suppress(Exception):  # A property that does not apply to this object.
                if type(number := getattr(value, name)) in (bool, int, float):
                    field = structure.Tree("value", f"{tree.path}.{name}", number)
                    tree = replace(tree, keys=(*tree.keys, name), children=(*tree.children, field), class_name="")
    return tree


def _is_plain(value: Any) -> bool:
    is_path = isinstance(value, str) and os.path.isabs(value) and os.path.exists(value) and len(value) > 1
    is_dtype = type(value).__name__ == "dtype" or isinstance(value, structure.Text)
    return is_dtype or (type(value) in (type(None), bool, int, float, str) and not is_path)
