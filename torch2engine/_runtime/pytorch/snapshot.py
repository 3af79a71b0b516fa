"""A record of a model's attributes, which tells what a call has changed and puts it back."""

from __future__ import annotations

import operator
import sys
import types
from collections import deque
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "not set", "__reduce__": lambda _: "ABSENT"})()
_DEPTH = 4
_LONGEST = 1000  # The items of a longer container are not looked into.
_LARGEST_ARRAY = 1 << 20  # Bytes. Writes into a larger NumPy array are not seen.
_TABLES = ("_buffers", "_parameters", "_modules")
_LIBRARIES = {"torch", "torch2engine", "numpy", *sys.stdlib_module_names}
_SCALARS = {type(None), bool, int, float, str}


def is_library(module_name: object) -> bool:
    """Whether a Python module belongs to torch, NumPy, the standard library or this package, and so to no model."""
    return str(module_name).partition(".")[0] in _LIBRARIES


class Attribute(NamedTuple):
    """An attribute of the submodule at `path`."""

    path: str
    name: str

    def __str__(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    def _table(self, model: nn.Module) -> dict[str, Any]:
        own = vars(model.get_submodule(self.path))
        return next((own[table] for table in _TABLES if self.name in own[table]), own)

    def get(self, model: nn.Module) -> Any:
        return self._table(model).get(self.name, ABSENT)

    def set(self, model: nn.Module, value: Any) -> None:
        if value is ABSENT:
            self._table(model).pop(self.name, None)
        else:
            self._table(model)[self.name] = value


class Slots(MutableMapping[str, Any]):
    """The attributes of an object that has `__slots__`, as a mapping."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        members = (item for kind in type(owner).__mro__ for item in vars(kind).items())
        self._names = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._names if hasattr(self._owner, name)])

    def __len__(self) -> int:
        return len(list(iter(self)))


def fields_of(value: Any) -> MutableMapping[str, Any] | None:
    """The attributes of an object of the user's own class, or of a namespace."""
    kind = type(value)
    is_foreign = is_library(kind.__module__) and kind is not types.SimpleNamespace
    if is_foreign or isinstance(value, (type, torch.Tensor, nn.Module, types.ModuleType)):
        return None
    fields = getattr(value, "__dict__", None)
    return Slots(value) if not fields and hasattr(kind, "__slots__") else fields if isinstance(fields, dict) else None


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, np.ndarray):
        return [holder.tobytes()]
    if isinstance(holder, dict):
        return [*dict.keys(holder), *dict.values(holder)]
    return [*holder, *holder.values()] if isinstance(holder, Slots) else list(holder)


def _is_as(holder: Any, contents: list[Any]) -> bool:
    now = _contents(holder)
    if isinstance(holder, np.ndarray):
        return now == contents
    return len(now) == len(contents) and all(map(operator.is_, now, contents))


def _as_mapping(contents: list[Any]) -> dict[Any, Any]:
    return dict(zip(contents[: len(contents) // 2], contents[len(contents) // 2 :], strict=True))


class Snapshot:
    """Covers every submodule's attributes, and the containers and objects in them. Tensors are not copied."""

    def __init__(self, model: nn.Module) -> None:
        self._tables: list[tuple[str, dict[str, Any], list[Any]]] = []
        self._inner: dict[int, tuple[Attribute, Any, list[Any]]] = {}
        for path, module in model.named_modules():
            own = vars(module)
            tables = [own, *(own[name] for name in _TABLES if isinstance(own.get(name), dict))]
            self._tables += [(path, table, _contents(table)) for table in tables]
            for name, value in list(own.items()):
                if name not in _TABLES and type(value) not in _SCALARS:
                    self._add(Attribute(path, name), value, _DEPTH)

    def _add(self, attribute: Attribute, value: Any, depth: int) -> None:
        if id(value) in self._inner or not depth:
            return
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.nbytes <= _LARGEST_ARRAY:
            self._inner[id(value)] = attribute, value, _contents(value)
        is_container = isinstance(value, (dict, list, set, deque, tuple))
        holder = value if is_container else fields_of(value)
        if holder is None:
            return
        contents = _contents(holder)
        if not isinstance(value, tuple) and (not is_container or type(value).__module__ in ("builtins", "collections")):
            self._inner[id(value)] = attribute, holder, contents
        for item in contents if len(contents) <= _LONGEST else ():
            if type(item) not in _SCALARS:
                self._add(attribute, item, depth - 1)

    def changed(self) -> list[Attribute]:
        found = [attribute for attribute, holder, was in self._inner.values() if not _is_as(holder, was)]
        for path, table, contents in self._tables:
            if not _is_as(table, contents):
                was = _as_mapping(contents)
                names = (name for name in {**was, **table} if was.get(name, ABSENT) is not table.get(name, ABSENT))
                found += [Attribute(path, name) for name in names]
        return list(dict.fromkeys(found))

    def restore(self) -> None:
        """Touches only what has changed, as other threads may be using the model."""
        for _, holder, contents in (*self._tables, *self._inner.values()):
            if _is_as(holder, contents):
                continue
            if isinstance(holder, (dict, Slots)):
                was = _as_mapping(contents)
                kept = [key for key in holder if key in was]
                for key in [key for key in holder if key not in was or kept != list(was)[: len(kept)]]:
                    del holder[key]
                for key, value in was.items():
                    holder[key] = value
            elif isinstance(holder, np.ndarray):
                holder[...] = np.frombuffer(contents[0], holder.dtype).reshape(holder.shape)
            else:
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(contents)
