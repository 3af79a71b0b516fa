"""The ways in which users write down a call."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...errors import InputError
from ..arrays import StoredArray


class Call:
    """One call of a model with both positional and keyword arguments, for use as an example or a sample.

    convert(model, Call(ids, attention_mask=mask))
    """

    _numbers: Mapping[str, str] = {}  # The Python numbers in it that are inputs of the engine, with their types.
    _stored: Mapping[str, StoredArray] = {}  # By name, its tensors that are in a temporary file already.

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Call({', '.join(parts)})"


def as_call(value: Any) -> Call:
    if isinstance(value, Call):
        return value
    if type(value) is tuple:
        return Call(*value)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise InputError(
                "A mapping means keyword arguments, so its keys must be strings. To pass the mapping as one "
                "argument, put it in a tuple: (mapping,)."
            )
        return Call(**value)
    return Call(value)


def collect_calls(example: Any, samples: Iterable[Any] | None) -> Iterator[Call]:
    """The example, then the samples, one at a time."""
    single = isinstance(samples, (Mapping, Call, str)) or hasattr(samples, "shape")
    if single or not (samples is None or isinstance(samples, Iterable)):
        raise InputError(
            f"samples must be an iterable of calls, but is one {type(samples).__name__}. Put it in a list: "
            "samples=[that]."
        )
    given = [] if example is None else [example]
    return map(as_call, itertools.chain(given, () if samples is None else samples))


def list_hint(call: Call) -> str:
    """Advice for a call that failed and may be a data loader's `[x, y]` or torch2trt's `[x]`."""
    if len(call.args) != 1 or call.kwargs or not isinstance(call.args[0], list):
        return ""
    return (
        " A list is passed as one argument. For torch2trt's [x], pass x, or a tuple of arguments; "
        "for a data loader's [x, y], pass samples=(x for x, y in loader)."
    )
