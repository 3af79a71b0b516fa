"""Everything but its weights that decides what a model computes: its modules, attributes and variables."""

from __future__ import annotations

import itertools
import operator
import threading
import types
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ..interception import underneath
from ..snapshot import ABSENT, Attribute
from .contents import BOOKKEEPING, Contents, checksum
from .fingerprint import Fingerprint
from .variables import variables_of

_PURE_HOOKS = ("torch.nn.utils.", "transformers.")  # They compute weights, or collect what the model returns.
_recording = threading.RLock()


@contextmanager
def attribute_reads(model: nn.Module) -> Iterator[set[Attribute]]:
    """Collects the attributes that are read meanwhile, of the model's modules and of shallow copies of them.

    Python has a hook for this only on classes, so it goes on those that the model is made of. Giving each module a
    subclass instead would change what `type(layer) is nn.Linear` says, and with it the path through `forward`.
    """
    reads: set[Attribute] = set()
    paths = {id(module._modules): path for path, module in model.named_modules()}

    def recording(read: Callable[[nn.Module, str], Any]) -> Callable[[nn.Module, str], Any]:
        def record(module: nn.Module, name: str) -> Any:
            path = paths.get(id(object.__getattribute__(module, "__dict__").get("_modules")))
            if path is not None and name not in BOOKKEEPING and not name.startswith("__"):
                reads.add(Attribute(path, name))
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
        if isinstance(module, torch.jit.ScriptModule):
            return f"its submodule {path!r} is TorchScript, whose attributes cannot be watched"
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

    def __init__(self, model: nn.Module, reads: Collection[Attribute], function: Callable[..., Any]) -> None:
        """`function` is the method that has made the `reads`."""
        modules = {path: each for path, each in model.named_modules() if not isinstance(each, torch.jit.ScriptModule)}
        inner = [vars(module) for module in modules.values()][1:]
        self._reads = sorted(each for each in reads if each.path in modules and each != ("", "forward"))
        self._own_names = [each.name for each in self._reads if not each.path]
        watched = [each for each in self._reads if each.path] + [
            Attribute(path, "training") for path in modules if path
        ]
        self._owners, self._names = [vars(modules[each.path]) for each in watched], [each.name for each in watched]
        of_classes = dict.fromkeys((type(modules[path]), name) for path, name in self._reads)
        # Class methods are made anew at each look.
        self._of_classes = [key for key in of_classes if getattr(*key, None) is getattr(*key, None)]
        self._weight_tables = [own[name] for own in inner for name in ("_parameters", "_buffers")]
        self._tables = [own[name] for own in inner for name in ("_modules", "_forward_hooks", "_forward_pre_hooks")]
        # An engine has these built in, though they are buffers.
        self._built_in = [
            (module._buffers, name)
            for module in modules.values()
            for name in sorted(module._non_persistent_buffers_set)
            if (buffer := module._buffers.get(name)) is not None and not buffer.is_floating_point()
        ]
        self._own = set(map(id, modules.values()))
        self._contents = Contents(self._own)
        roots = [function, *self._attribute_values(model), *(getattr(*key, None) for key in of_classes)]
        self._variables = variables_of(map(underneath, roots), lambda value: id(value) in self._own)
        self._first: list[Any] = []
        self._values: list[Any] = []
        self._frozen: list[Any] = []
        self._mutable: list[Any] = []
        self._of_weights, self._of_others = Fingerprint(), Fingerprint()

    def _attribute_values(self, model: nn.Module) -> list[Any]:
        own = vars(model)
        values = [own.get(name, ABSENT) for name in self._own_names]
        values += map(dict.get, self._owners, self._names, itertools.repeat(ABSENT))
        return values

    def _can_change(self, value: Any) -> bool:
        is_method = isinstance(value, types.MethodType)
        return self._contents.can_change((value.__func__, value.__self__) if is_method else value)

    def read(self, model: nn.Module) -> tuple[object, object]:
        """A reading of the model's attributes, and one of its weights. Each stays equal while nothing changes."""
        own, hooks = vars(model), torch.nn.modules.module
        tables = (own["_modules"], hooks._global_forward_hooks, hooks._global_forward_pre_hooks, *self._tables)
        values = self._attribute_values(model)
        values += [getattr(owner, name, ABSENT) for owner, name in self._of_classes]
        values += [read() for read in self._variables.values()]
        plain = len(values)
        values += itertools.chain.from_iterable(map(operator.methodcaller("values"), filter(None, tables)))
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            self._first = self._first or values  # Kept alive, so that no newcomer can take the id of one.
            self._values = values
            bare = [ABSENT if value is not underneath(value) else value for value in values[:plain]]
            can_change = self._can_change
            self._mutable = list({id(value): value for value in bare if can_change(value)}.values())
            self._frozen = [None if can_change(value) else self._contents.of(value, []) for value in bare]
            self._frozen += map(id, values[plain:])
        held = itertools.chain.from_iterable(
            map(dict.values, (own["_parameters"], own["_buffers"], *self._weight_tables))
        )
        weights: list[Tensor] = [tensor for tensor in held if tensor is not None]
        others: list[Tensor] = []
        contents = [self._contents.of(value, others) for value in self._mutable]
        if others:
            known = set(map(id, weights))
            others = [tensor for tensor in others if id(tensor) not in known]
        others += [tensor for table, name in self._built_in if (tensor := table.get(name)) is not None]
        return (self._frozen, contents, self._of_others(others)), self._of_weights(weights)

    def checksums(self, model: nn.Module, lenient: bool = False) -> dict[str, int]:
        """One for each attribute and variable, by name. They hold for an equal model in another process too.

        Parameters and persistent buffers are left out. `lenient` is as `Contents` has it.
        """
        modules, contents, found = dict(model.named_modules()), Contents(self._own, True, lenient), {}
        values = {name: read() for name, read in self._variables.items()}
        for each in self._reads:
            module = modules[each.path]
            is_weight = each.name in module._parameters or each.name in module._buffers
            if not is_weight or each.name in module._non_persistent_buffers_set:
                value = each.get(model)
                values[str(each)] = getattr(type(module), each.name, ABSENT) if value is ABSENT else value
        weights = set(map(id, model.state_dict(keep_vars=True).values()))
        for name, value in values.items():
            is_code = (callable(value) or isinstance(value, property)) and not contents.can_change(value)
            if value is underneath(value) and not (lenient and is_code):
                tensors: list[Tensor] = []
                text = repr(contents.of(value, tensors))
                sums = [(tuple(each.shape), checksum(each)) for each in tensors if id(each) not in weights]
                found[name] = zlib.crc32(f"{text}{sums}".encode(errors="replace"))
        return found


def first_difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    return next((name for name in {**before, **now} if before.get(name) != now.get(name)), None)
