"""Private random generators for the runs of a conversion.

Saving and restoring torch's own generators would not do: other threads would then draw the same numbers twice.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Generators(dict[torch.device, torch.Generator]):
    def __init__(self, seed: int | None = None) -> None:
        self._seed = seed

    def __missing__(self, device: torch.device) -> torch.Generator:
        own = self[device] = torch.Generator(device)
        return own.set_state(_shared(device).get_state()) if self._seed is None else own.manual_seed(self._seed)


def _shared(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


_generators: ContextVar[_Generators | None] = ContextVar("generators", default=None)
_is_swapped = ContextVar("is_swapped", default=False)  # An outer mode that swapped too would undo the draw.


@contextmanager
def fresh_generators(seed: int | None = None) -> Iterator[None]:
    """Inside the block, every `PrivateRandomness` of this thread draws from one set of generators.

    Without a seed, they start as torch's own are.
    """
    token = _generators.set(_Generators(seed))
    try:
        yield
    finally:
        _generators.reset(token)


class PrivateRandomness(TorchDispatchMode):
    """Sends this thread's random operators to the private generators. `drew` says whether one took a number."""

    def __init__(self) -> None:
        super().__init__()
        self.drew = False
        self._generators = _Generators() if (shared := _generators.get()) is None else shared

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or _is_faking() or _is_swapped.get():
            return func(*args, **kwargs)
        given = {each.name: each.default_value for each in func._schema.arguments}
        given.update(zip(list(given), args, strict=False), **kwargs)
        is_off = given.get("train") is False or 0 in (given.get("dropout_p"), given.get("dropout"))
        device = _device_of(given)
        if is_off or given.get("generator") is not None or device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        own = self._generators[device]
        before = own.get_state()
        if (overload := _with_generator(func)) is not None:
            leading = args[: list(given).index("generator")] if "generator" in given else args
            result = overload(*leading, **{**kwargs, "generator": own})
        else:
            with _in_place_of(_shared(device), own):
                result = func(*args, **kwargs)
        self.drew = self.drew or not torch.equal(before, own.get_state())
        return result


def _is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _device_of(given: dict[str, Any]) -> torch.device:
    tensors = (value for value in given.values() if isinstance(value, torch.Tensor))
    device = torch.device(given.get("device") or next((tensor.device for tensor in tensors), "cpu"))
    if device.type == "cuda":
        torch.cuda.init()
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    return torch.device(device.type)


@functools.cache
def _with_generator(func: Any) -> Any:
    """The overload of an operator that takes the same arguments and a generator, if it has one."""

    def arguments(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    for overload in (func, *(getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())):
        others = [each for each in arguments(overload) if each[0] != "generator"]
        if others != arguments(overload) and (overload is func or others == arguments(func)):
            return overload
    return None


@contextmanager
def _in_place_of(shared: torch.Generator, own: torch.Generator) -> Iterator[None]:
    """For the few kernels that take no generator, such as fused dropout."""
    before = shared.get_state()
    shared.set_state(own.get_state())
    token = _is_swapped.set(True)
    try:
        yield
    finally:
        _is_swapped.reset(token)
        own.set_state(shared.get_state())
        shared.set_state(before)
