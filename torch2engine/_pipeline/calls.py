"""A model and all its calls as one module: a method, several kinds of call, Python numbers that vary, and state."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
from torch import nn

from .._core.calls.axes import require_all_used
from .._core.calls.call import Call, collect_calls
from .._core.calls.kinds import MOST_KINDS
from .._core.options import Options
from .._core.progress import progress_display
from .._core.retry import Budget
from .._core.warn import warn
from .._export.describe import Source, unwrapped
from .._export.forms.files import loaded
from .._export.forms.programs import stored_example
from .._runtime.pytorch.interception import underneath
from .._runtime.pytorch.randomness import PrivateRandomness
from .._runtime.pytorch.view import view_of_method
from .._verify.state import KeepsStateError
from ..errors import InputError
from ..runtime import EngineModule
from .carrying import carried
from .convert import convert_kind
from .failures import classes_of
from .kinds import Kind, Stream
from .kinds_module import KindsModule
from .parts.search import FAILURES
from .public_attributes import public_attributes

Check = Callable[[Source], None]


@dataclass(frozen=True)
class Made:
    """The module for one kind of call, what falls short about it, and the calls that it was made from."""

    module: EngineModule
    shortfalls: Sequence[str]
    calls: Callable[[], Iterator[Call]]


def owner_of(method: Any) -> nn.Module | None:
    """The module, if this is one of its bound methods."""
    method = underneath(method)
    return method.__self__ if inspect.ismethod(method) and isinstance(method.__self__, nn.Module) else None


def convert_calls(model: Any, example: Any, samples: Iterable[Any] | None, options: Options) -> EngineModule:
    budget, model = Budget(options.time_budget), loaded(model)
    calls = collect_calls(stored_example(model) if example is None and samples is None else example, samples)
    with progress_display(options.progress):
        if isinstance(model, (str, os.PathLike, onnx.ModelProto)):
            module, shortfalls = convert_kind(model, calls, options, budget)
        else:
            module, shortfalls = _convert_module(model, calls, options, budget)
    if shortfalls:
        warn(" ".join(dict.fromkeys(shortfalls)))
    return module


def _convert_module(
    given: Any, calls: Iterable[Call], options: Options, budget: Budget
) -> tuple[EngineModule, list[str]]:
    is_method = (owner := owner_of(given)) is not None
    owner = unwrapped(given if owner is None else owner)
    site = ("", _name_of(owner, underneath(given))) if is_method else None
    model = view_of_method(owner, site[1]) if site else owner
    with PrivateRandomness():  # A data loader draws its seeds.
        stream = Stream(model.forward, calls)
    if not stream.kinds:
        raise InputError("An example call is needed: pass one after the model, or samples=[...] that is not empty.")
    try:
        made, with_state = convert_kinds(model, stream, options, budget), None
    except KeepsStateError as error:
        with_state = carried(model, error.state, stream)
    if with_state is not None:
        made = convert_kinds(with_state.model, with_state.stream, replace(options, _is_lenient=True), budget)
    modules = [each.module for each in made]
    if len(modules) > 1 or with_state is not None:
        require_all_used(options.dynamic_axes, options.profiles, [each._program.engine_spec for each in modules])
    for each in modules:
        each._program = replace(each._program, site=site, classes=classes_of(dict(owner.named_modules())))
    modules[0]._program = replace(modules[0]._program, attributes=public_attributes(owner))
    shortfalls = [sentence for each in made for sentence in each.shortfalls]
    if with_state is not None:
        return KindsModule(modules, with_state.state, with_state.wrap), shortfalls
    return modules[0] if len(modules) == 1 else KindsModule(modules), shortfalls


def _name_of(owner: nn.Module, method: Any) -> str:
    names = itertools.chain([method.__name__], vars(owner), dir(type(owner)))
    found = (
        name for name in names if underneath(inspect.getattr_static(owner, name, None)) in (method, method.__func__)
    )
    if (name := next(found, None)) is None:
        raise InputError(
            f"{method.__name__!r} is not a method of the model's own class. Pass one such as model.decode."
        )
    return name


def convert_kinds(
    model: nn.Module, stream: Stream, options: Options, budget: Budget, check: Check | None = None
) -> list[Made]:
    options = replace(options, _is_lenient=True) if len(stream.kinds) > 1 else options
    return [made for kind in stream.kinds for made in _convert_kind(model, kind, options, budget, check)]


def _convert_kind(model: nn.Module, kind: Kind, options: Options, budget: Budget, check: Check | None) -> list[Made]:
    """Numbers that vary become inputs. Where that fails they steer Python code, and each value gets an engine.

    Integers steer more often than floats, so they are fixed first.
    """
    floats = tuple(name for name, dtype in kind.varying.items() if dtype != "int64")
    choices = [
        each for each in dict.fromkeys([tuple(kind.varying), floats, ()]) if len(kind.groups(each)) <= MOST_KINDS
    ]

    def convert(inputs: Sequence[str], options: Options) -> list[Made]:
        groups = [functools.partial(kind.calls, indices, inputs) for indices in kind.groups(inputs)]
        options = replace(options, _is_lenient=True) if len(groups) > 1 else options
        return [Made(*convert_kind(model, calls(), options, budget, check), calls) for calls in groups]

    for inputs in choices[:-1]:
        try:
            return convert(inputs, replace(options, fallback="error"))
        except FAILURES as error:
            if isinstance(error, KeepsStateError) or budget.is_spent:
                raise
    return convert(choices[-1], options)
