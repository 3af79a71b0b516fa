"""Capturing or guarding each tensor that turns into a Python value while TorchScript traces.

The tracer makes every size a tensor, so this covers branches and loops on shapes as well as on data.
"""

from __future__ import annotations

import dis
import functools
import operator
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..._core.calls.spec import Guard
from ..._core.graph.origin import Origin
from ..decompositions.elementwise import isclose
from ..decompositions.form import untraced
from ..job import guard_at
from ..lookups import Lookup, is_only_a_message, is_users
from . import numbers

_READS = {"__int__", "__float__", "__index__", "__complex__", "numpy", "__array__", "__dlpack__", "__reduce_ex__"}
# Functions that give a Python bool, and the same test as a tensor.
_TESTS: dict[str, Callable[..., Tensor]] = {
    "__bool__": lambda tensor: tensor.to(torch.bool),
    "is_nonzero": lambda tensor: tensor.to(torch.bool),
    "equal": lambda left, right: (left == right).all(),
    "allclose": lambda *args, **kwargs: isclose(*args, **kwargs).all(),
    "__contains__": lambda tensor, element: (tensor == element).any(),
}
_TEXT = {"__format__", "__repr__"}
_COUNTING = {"unbind": 1, "split": 2, "chunk": 2}  # The position of the axis, whose size sets how many results come.
_INTERCEPTING = {"__torch_function__", "handle_torch_function", "__len__", *_TEXT}
_CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor", "asarray"}


class GuardRecorder(TorchFunctionMode):
    """`flags` are traced truth values that held during the trace; `guards` say where each comes from.

    `readers` has the globals of each module whose code may have read a tensor through `int`, `min` or their like.
    """

    def __init__(self, model: nn.Module, log: list[str]) -> None:
        super().__init__()
        self.flags: list[Tensor] = []
        self.guards: list[Guard] = []
        self.readers: dict[int, dict[str, Any]] = {}
        self._log = log
        self._thread = threading.get_ident()
        self._lookups: list[tuple[Lookup, Origin, Tensor, str, str]] = []
        self._paths = {id(module): path for path, module in model.named_modules()}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not torch.jit.is_tracing():
            return func(*args, **kwargs)
        if (captured := self._capture(func, name, args, kwargs)) is not NotImplemented:
            return captured
        warned = len(self._log)
        result = func(*args, **kwargs)
        converted = any("Converting a tensor" in message for message in self._log[warned:])
        numbers.note_operands(name, args, result)
        if name in numbers.READ_BY and numbers.READ_BY[name] & set((caller := _caller()).f_code.co_names):
            self._add_reader(caller.f_globals)
        if name in _TESTS:
            flag = _TESTS[name](*args, **kwargs)
            self._add(flag if result else ~flag, "branch", f"was {result}")
        elif name in _READS:
            if not (_is_formatting(caller := _caller()) and is_only_a_message(caller)):
                self._guard_value(args[0])
        elif name in _TEXT:
            result = self._as_text(name, args[0], result, _caller())
        elif name == "__len__":
            self._guard_value(args[0].size(0))
        elif (name == "stride" or func == Tensor.nbytes.__get__) and is_users(_caller()):  # type: ignore[attr-defined]
            for axis in _axes_in_stride(*args, **kwargs) if name == "stride" else range(args[0].dim()):
                self._guard_value(args[0].size(axis))
        elif name in _COUNTING:
            self._count_parts(name, args, kwargs, result)
        elif converted and not hasattr(
            func, "__code__"
        ):  # An operator took a traced number where it needs a plain one.
            for value in tree_leaves((args[1:], kwargs)):
                if isinstance(value, Tensor) and value.dim() == 0:
                    self._guard_value(value)
        del self._log[warned:]
        return result

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        for lookup, origin, flag, kind, outcome in self._lookups:
            if not lookup.fills_a_cache:
                self._add(flag, kind, outcome, origin)

    def _as_text(self, name: str, tensor: Tensor, text: str, caller: FrameType) -> str:
        """A traced number shows as the number that it stands for."""
        if tensor.dim() or not is_users(caller) or is_only_a_message(caller):
            return text
        with untraced():
            value = tensor.item()
        kind = "value" if isinstance(value, float) else "branch"
        self._lookups.append((Lookup.at(caller), self._origin(), tensor == value, kind, f"made text of {value}"))
        return repr(value) if name == "__repr__" else text

    def hash_of(self, tensor: Tensor, caller: FrameType) -> int:
        """A traced number that is among a table's keys hashes as that key. Any other is guarded to stay out of them."""
        if threading.get_ident() != self._thread or not torch.jit.is_tracing() or not is_users(caller) or tensor.dim():
            return id(tensor)
        lookup = Lookup.at(caller)
        with torch._C.DisableTorchFunction():
            with untraced():
                value = tensor.item()
            keys = lookup.keys()
            if value in keys or lookup.is_too_long():
                self._lookups.append((lookup, self._origin(), tensor == value, "branch", f"looked up {value}"))
                return hash(value)
            if keys:
                flag = functools.reduce(operator.and_, (tensor != key for key in sorted(keys)))
                self._lookups.append((lookup, self._origin(), flag, "branch", f"did not find {value}"))
        return id(tensor)

    def _add_reader(self, scope: dict[str, Any]) -> None:
        if str(scope.get("__name__")).partition(".")[0] not in ("torch", "torch2engine"):
            self.readers[id(scope)] = scope

    def _capture(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Keeps in the graph what would otherwise become a constant."""
        if name == "item" and args[0].numel() == 1:
            return args[0].reshape(()).clone()
        if name == "tolist":
            return self._as_list(args[0])
        if name == "__deepcopy__":
            return args[0].clone()
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if name in _CONSTRUCTORS and args and any(isinstance(leaf, Tensor) for leaf in _numbers(args[-1])):
            with untraced():
                like = func(*args, **kwargs)
            return _stacked(args[-1], like)
        if name == "tensor":  # The trace's constant shares the result's memory, so a write would change both.
            return func(*args, **kwargs).clone()
        return NotImplemented

    def _as_list(self, tensor: Tensor) -> Any:
        if tensor.dim() == 0:
            return tensor
        self._guard_value(tensor.size(0))
        return [self._as_list(tensor[index]) for index in range(len(tensor))]

    def _count_parts(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], parts: Sequence[Tensor]) -> None:
        position = _COUNTING[name]
        size = args[0].size(args[position] if len(args) > position else kwargs.get("dim", 0))
        each: Any = args[1] if len(args) > 1 else next((value for key, value in kwargs.items() if key != "dim"), None)
        if name == "unbind":
            self._guard_value(size)
        elif not isinstance(each, (list, tuple)):
            each = (size + each - 1) // each if name == "chunk" else each
            fits = (size > each * (len(parts) - 1)) & (size <= each * len(parts))
            if fits:
                self._add(fits, "branch", f"gave {len(parts)} parts")

    def _guard_value(self, tensor: Any) -> None:
        with untraced():
            held = tensor.detach().clone()
        same = tensor == held
        shown = f"the value {held.item()}" if held.numel() == 1 else "certain values"
        self._add(same if held.dim() == 0 else same.all(), "value", f"read {shown} from a tensor")

    def _origin(self) -> Origin:
        return Origin.of_frames(list(traceback.walk_stack(sys._getframe())), self._paths)

    def _add(self, flag: Tensor, kind: str, outcome: str, origin: Origin | None = None) -> None:
        self.flags.append(flag.reshape(1))
        self.guards.append(guard_at(origin or self._origin(), len(self.guards), kind, outcome))


def _axes_in_stride(tensor: Tensor, dim: int | None = None) -> list[int]:
    """The axes whose sizes decide this axis's stride, or any axis's: those that lie inside it in memory."""
    with untraced():
        inner_first = sorted(range(tensor.dim()), key=lambda axis: (tensor.stride(axis), -axis))
        return inner_first[: -1 if dim is None else inner_first.index(dim % tensor.dim())]


def _caller() -> FrameType:
    """The code that made the call that is being intercepted."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next(frame for frame in frames if frame.f_code.co_name not in _INTERCEPTING)


def _is_formatting(caller: FrameType) -> bool:
    """Whether the value is going into an f-string."""
    return dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith(("FORMAT_", "CONVERT_VALUE"))


def _numbers(data: Any) -> list[Any]:
    return [leaf for item in data for leaf in _numbers(item)] if isinstance(data, (list, tuple)) else [data]


def _stacked(data: Any, like: Tensor) -> Tensor:
    if isinstance(data, Tensor):
        return data.to(like.device, like.dtype)
    if not isinstance(data, (list, tuple)):
        return torch.tensor(data, dtype=like.dtype, device=like.device)
    items = [_stacked(item, like) for item in data]
    return torch.stack(
        [item.reshape(()) if isinstance(raw, Tensor) else item for item, raw in zip(items, data, strict=True)]
    )
