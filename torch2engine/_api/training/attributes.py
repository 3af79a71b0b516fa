"""Everything in a model but its weights that decides what `forward` computes: its modules and their attributes."""

from __future__ import annotations

import enum
import itertools
import operator
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from .fingerprint import Fingerprint

_DEPTH = 4
_ABSENT = object()
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum, range)
_BOOKKEEPING = frozenset(vars(nn.Module()))
_PURE_HOOKS = ("torch.nn.utils.", "transformers.")  # They compute weights, or collect what the model returns.
_recording = threading.RLock()


@contextmanager
def attribute_reads(model: nn.Module) -> Iterator[set[tuple[int, str]]]:
    """Collects the id of each of the model's modules whose attribute is read meanwhile, with the attribute's name.

    Python has a hook for this only on classes, so it goes on those that the model is made of. Giving each module a
    subclass instead would change what `type(layer) is nn.Linear` says, and with it the path through `forward`.
    """
    reads: set[tuple[int, str]] = set()
    watched = set(map(id, model.modules()))

    def recording(read: Callable[[nn.Module, str], Any]) -> Callable[[nn.Module, str], Any]:
        def record(module: nn.Module, name: str) -> Any:
            if id(module) in watched:
                reads.add((id(module), name))
            return read(module, name)

        return record

    with _recording, ExitStack() as stack:
        hooks = {type(module): recording(type(module).__getattribute__) for module in model.modules()}
        for kind, hook in hooks.items():
            stack.enter_context(mock.patch.object(kind, "__getattribute__", hook))
        yield reads


def obstacle(model: nn.Module) -> str | None:
    """What an engine would pass over, if anything."""
    for path, module in itertools.islice(model.named_modules(), 1, None):
        if module.training:
            return f"its submodule {path!r} is in training mode"
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not str(getattr(hook, "__module__", "")).startswith(_PURE_HOOKS):
                return f"its submodule {path!r} has a hook"
    hooks = torch.nn.modules.module
    return (
        "a hook is registered for all modules"
        if hooks._global_forward_hooks or hooks._global_forward_pre_hooks
        else None
    )


class AttributeSnapshot:
    """Takes quick readings of a model. It holds no reference to the model itself, which may thus be freed."""

    def __init__(self, model: nn.Module, reads: set[tuple[int, str]], alias: int) -> None:
        """`reads` has `alias` for the model's id."""
        inner = list(model.modules())[1:]
        self._inner = [vars(module) for module in inner]
        wanted: dict[int, list[str]] = {}
        for owner, name in sorted(reads):
            if name not in _BOOKKEEPING and not name.startswith("__"):
                wanted.setdefault(owner, []).append(name)
        self._own_names = [name for name in wanted.get(alias, ()) if name != "forward"]
        pairs = [(module, name) for module in inner for name in ("training", *wanted.get(id(module), ()))]
        self._owners, self._names = [vars(module) for module, _ in pairs], [name for _, name in pairs]
        of_classes = [(type(module), name) for module, name in pairs] + [(type(model), n) for n in self._own_names]
        # Class methods are made anew at each look.
        self._of_classes = [key for key in dict.fromkeys(of_classes) if getattr(*key, None) is getattr(*key, None)]
        self._weight_tables = [own[name] for own in self._inner for name in ("_parameters", "_buffers")]
        names = ("_modules", "_forward_hooks", "_forward_pre_hooks")
        self._tables = [own[name] for own in self._inner for name in names]
        self._first: list[Any] = []
        self._values: list[Any] = []
        self._frozen: list[Any] = []
        self._mutable: list[Any] = []
        self._of_weights, self._of_others = Fingerprint(), Fingerprint()

    def read(self, model: nn.Module) -> tuple[object, object]:
        """A reading of the model's attributes, and one of its weights. Each stays equal while nothing changes."""
        own, hooks = vars(model), torch.nn.modules.module
        tables = (own["_modules"], hooks._global_forward_hooks, hooks._global_forward_pre_hooks, *self._tables)
        values = [own.get(name, _ABSENT) for name in self._own_names]
        values += map(dict.get, self._owners, self._names, itertools.repeat(_ABSENT))
        values += [getattr(owner, name, _ABSENT) for owner, name in self._of_classes]
        values += itertools.chain.from_iterable(map(operator.methodcaller("values"), filter(None, tables)))
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            self._first = self._first or values  # Kept alive, so that no newcomer can take the id of one.
            self._values = values
            self._mutable = list({id(value): value for value in values if _can_change(value)}.values())
            self._frozen = [None if _can_change(value) else _frozen(value, _DEPTH, []) for value in values]
        held = itertools.chain.from_iterable(
            map(dict.values, (own["_parameters"], own["_buffers"], *self._weight_tables))
        )
        weights: list[Tensor] = [tensor for tensor in held if tensor is not None]
        others: list[Tensor] = []
        contents = [_frozen(value, _DEPTH, others) for value in self._mutable]
        if others:
            known = set(map(id, weights))
            others = [tensor for tensor in others if id(tensor) not in known]
        return (self._frozen, contents, self._of_others(others)), self._of_weights(weights)


def _is_opaque(value: Any) -> bool:
    return isinstance(value, (nn.Module, property)) or callable(value) or value is _ABSENT


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return not (isinstance(value, _PLAIN) or _is_opaque(value))


def _frozen(value: Any, depth: int, tensors: list[Tensor]) -> Any:
    """Something that compares by the value's contents. Tensors in it go to `tensors` instead."""
    if isinstance(value, _PLAIN):
        return type(value), value if value == value else None
    if isinstance(value, Tensor):
        tensors += [value] if value.layout == torch.strided else []
        return Tensor
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype, value.shape, zlib.crc32(value.tobytes())
    if depth == 0 or _is_opaque(value):
        return id(value)
    if isinstance(value, (tuple, list, set, frozenset)):
        return [_frozen(item, depth - 1, tensors) for item in value]
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    return id(value) if fields is None else [(key, _frozen(item, depth - 1, tensors)) for key, item in fields.items()]
