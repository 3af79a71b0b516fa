"""Values in a form that compares by their contents."""

from __future__ import annotations

import enum
import functools
import types
import zlib
from collections import deque
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..snapshot import ABSENT, Slots

DEPTH = 4
BOOKKEEPING = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum, range)
_COMMONEST = frozenset((type(None), bool, int, str))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, property, staticmethod, classmethod)
_MACHINERY = ("logging", "threading", "queue", "concurrent", "multiprocessing", "typing", "_io", "tqdm")


def checksum(tensor: Tensor) -> int:
    flat = tensor.detach().to("cpu").resolve_conj().resolve_neg().contiguous().reshape(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


class Contents:
    """`own` has the ids of the model's modules, which are watched in another way.

    A `portable` form is the same for an equal model in another process. A `lenient` one also leaves out what differs
    between machines: devices, code, and the text and private fields inside objects, such as paths and versions.
    """

    def __init__(self, own: Container[int], portable: bool = False, lenient: bool = False) -> None:
        self._own, self._portable, self._lenient = own, portable, lenient

    def _is_opaque(self, value: Any) -> bool:
        if issubclass(value.__class__, _CODE) or id(value) in self._own or value is ABSENT:
            return True
        home = str(type(value).__module__)
        return home.partition(".")[0] in _MACHINERY or home.startswith(("torch2engine.", "torch._ops"))

    def can_change(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return any(map(self.can_change, value))
        return not (isinstance(value, _PLAIN) or self._is_opaque(value))

    def of(self, value: Any, tensors: list[Tensor], depth: int = DEPTH) -> Any:
        """Tensors in the value go to `tensors` instead."""
        kind = value.__class__  # Each isinstance would look it up again, which is slow in a transformers configuration.
        if issubclass(kind, _PLAIN):
            is_local = self._lenient and (isinstance(value, torch.device) or (depth < DEPTH and type(value) is str))
            return None if is_local else (type(value), value if value == value else None)
        if issubclass(kind, Tensor):
            tensors += [value] if value.layout == torch.strided and not value.is_meta else []
            return Tensor
        if issubclass(kind, (np.ndarray, np.generic)):
            return value.dtype, value.shape, zlib.crc32(value.tobytes())
        fields = None if depth == 0 or self._is_opaque(value) else self._fields(value, kind)
        if fields is None:
            if not self._portable:
                return id(value)
            code = None if self._lenient else getattr(value, "__code__", None)
            return getattr(value, "__name__", type(value).__name__), code and (code.co_code, code.co_firstlineno)
        quick = () if self._lenient else _COMMONEST  # This runs at each call, over every field of a configuration.
        items = [(key, (type(v), v) if type(v) in quick else self.of(v, tensors, depth - 1)) for key, v in fields]
        if issubclass(kind, (set, frozenset)):
            return sorted(repr(item) for _, item in items)
        return [each for each in items if str(each[0])[:1] != "_"] if self._lenient else items

    def _fields(self, value: Any, kind: type) -> list[tuple[Any, Any]] | None:
        if issubclass(kind, (tuple, list, set, frozenset, deque)):
            return list(enumerate(value))
        if issubclass(kind, Mapping):
            return list(dict.items(value) if isinstance(value, dict) else value.items())
        if issubclass(kind, functools.partial):
            return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
        if kind is types.MethodType:
            return [("func", value.__func__), ("self", value.__self__)]
        if issubclass(kind, nn.Module):  # One that the model uses, but does not own.
            return [
                (f"{path}.{name}", item)
                for path, module in value.named_modules()
                for table in (vars(module), module._parameters, module._buffers, {"class": type(module)})
                for name, item in table.items()
                if name == "training" or name not in BOOKKEEPING
            ]
        if not hasattr(value, "__dict__") and not hasattr(type(value), "__slots__"):
            return None
        slots = Slots(value).items() if hasattr(type(value), "__slots__") else ()
        is_users = type(value).__module__ != "builtins" and not self._lenient
        of_class = vars(type(value)).items() if is_users else ()
        settings = [(name, item) for name, item in of_class if type(item) in (bool, int, float) and name[0] != "_"]
        return [*getattr(value, "__dict__", {}).items(), *slots, *settings]
