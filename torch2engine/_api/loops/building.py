"""Converting the body of a method's loop, once the recorded calls have shown that repeating it gives their results."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._core.options import Options
from ..._core.retry import Budget
from ..._pipeline.calls import Check, convert_kinds
from ..._pipeline.kinds import Stream
from ..._pipeline.parts.recording import Recording
from ..._runtime.pytorch.interception import Site
from ..._runtime.pytorch.memory import is_tensor
from ..._runtime.pytorch.model_state import preserve_state
from ..._runtime.pytorch.view import view_of
from ...errors import ExportError, brief
from ..dispatch.tracked_engine import Reading, TrackedEngine
from ..programs.results import compare_results, leaves_of, seeded
from .part import Loop, split_of
from .source import Split
from .step import Form, Outcome, Progress, Variables, in_pytorch, learned, step_call

_TOLERANCE = 1e-4  # Both sides run the same kernels of PyTorch.


def converted_loop(site: Site, recording: Recording, options: Options, budget: Budget, check: Check) -> Loop:
    """Raises one of a conversion's errors if the loop has to stay in Python."""
    module = recording.module
    try:
        split = split_of(site, module)
        with preserve_state(module, private_randomness=False):
            loop = Loop(site, module, split, _form(split, module, recording.stream))
            steps = _steps(loop, recording.stream)
    except Exception as error:
        reason = error.summary if isinstance(error, ExportError) else f"its body fails by itself ({brief(error)})"
        raise ExportError(f"It repeats a step until the data says to stop, in Python, as {reason}.") from error
    function = loop.dispatcher.function
    for each in convert_kinds(view_of(module, function), steps, options, budget, check):
        if any(guard.on_data and guard.kind != "bound" for guard in each.module._program.engine_spec.checks):
            raise ExportError("Its loop stays in Python, as the body's path depends on the data.")
        reading = Reading(module, function, list(each.calls()), skips_written=True)
        loop.dispatcher.tracked.append(TrackedEngine(each.module, reading, (), None))
    return loop


class _Learned(Exception):
    """Leaves the method, which need not run further."""


def _form(split: Split, module: nn.Module, calls: Stream) -> Form:
    """From the first iteration, or else from the second."""

    def learn(peeled: int, local: Variables, most: int | None) -> None:
        with contextlib.suppress(*() if peeled else (Exception,)):
            found.append(learned(split, module, local, peeled))
        raise _Learned

    found: list[Form] = []
    for peeled in range(2):
        for call in calls:
            method = split.method(Progress(split, Form(peeled), functools.partial(learn, peeled)))
            with contextlib.suppress(_Learned):
                seeded(functools.partial(method, module, *call.args, **call.kwargs))
            if found:
                return found[0]
    raise ExportError("it does not run over a range")


def _steps(loop: Loop, calls: Stream) -> Stream:
    """Some of the step's calls. The method must give the same with the step as with its own loop."""
    view = view_of(loop.module, loop.dispatcher.function)
    recording = Recording(view, "forward")

    def step(**arguments: Any) -> Any:
        recording.add(Call(**arguments))
        return view(**arguments)

    def rest(limit: int, local: Variables, most: int | None) -> Outcome:
        return in_pytorch(step, step_call(loop.split, loop.form, local), min(limit, most or limit))

    for one, other in zip(calls, calls, strict=True):
        own = Progress(loop.split, loop.form, lambda local, most: None)
        expected = _result(functools.partial(loop.split.method(own), loop.module), one)
        actual = _result(loop.method(functools.partial(rest, own.iterations + 1)), other)
        if expected[0] != actual[0] or compare_results(expected[1], actual[1], _TOLERANCE)[1]:
            raise ExportError("its body gives another result as a function of tensors")
    if not recording.stream.kinds:
        raise ExportError("its state cannot be recorded")
    return recording.stream


def _result(method: Callable[..., Any], call: Call) -> tuple[object, Any]:
    """The kinds and the values of what the method returns, and of its arguments afterwards."""
    result = seeded(lambda: (method(*call.args, **call.kwargs), call.args, call.kwargs))
    return [each.kind for each in structure.describe(result, "", is_tensor).walk()], leaves_of(result)
