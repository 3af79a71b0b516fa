"""What an exporter is given, and the care taken around it."""

from __future__ import annotations

import copy
import linecache
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._core.calls.signature import Signature
from .._core.calls.spec import EngineSpec, Guard
from .._core.graph.graph import Graph
from .._core.graph.origin import Origin
from .._core.turns import raise_in
from .._runtime.pytorch.snapshot import Attribute, Snapshot
from ..errors import Blocker, Error, ExportError, brief
from .decompositions.sparse import make_dense
from .quiet import quiet

NO_OPERATOR_REMEDY = (
    "Write this step with other operators. To leave the model as it is, put that version in a "
    "torch2engine.register_decomposition function."
)
_one_at_a_time = threading.RLock()  # The exporters keep global state.


@dataclass(frozen=True)
class ExportJob:
    model: nn.Module
    signature: Signature
    engine_spec: EngineSpec
    tensors: Sequence[torch.Tensor]
    opset: int
    refittable: bool = False
    fixed: tuple[int, ...] = ()  # The positions of inputs that may become constants, under a guard.


class NotApplicableError(ExportError):
    """This way of exporting does not suit the model, and is not worth a mention."""

    def __init__(self) -> None:
        super().__init__("This exporter does not apply.")


class _OutOfTime(BaseException):
    """Not an Exception, so that the exporters' own handlers let it through."""


def run_exporter(
    name: str,
    export: Callable[[ExportJob], Graph],
    job: ExportJob,
    time_limit: float | None,
    values: Mapping[Attribute, Any],
) -> Graph:
    """Some attributes of the model have other `values` meanwhile."""
    snapshot = Snapshot(job.model)
    try:
        for attribute, value in values.items():
            attribute.set(job.model, copy.copy(value))
        make_dense(job.model)
        with _one_at_a_time, quiet():
            return _within(time_limit, lambda: export(job))
    except _OutOfTime:
        raise ExportError(
            f"The {name} exporter did not finish within {time_limit:g} s. Pass a larger timeout=, in seconds."
        ) from None
    except Exception as error:
        if isinstance(error, ExportError):
            raise
        raise ExportError(f"The {name} exporter failed:", [_blocker(error, job.model)]) from error
    finally:
        snapshot.restore()


def guard_at(origin: Origin, number: int, kind: str, outcome: str) -> Guard:
    """The guard on what a line of the model read. `outcome` is such as "was True"."""
    location = origin.location
    file, _, line = location.rpartition(":")
    code = linecache.getline(file, int(line)).strip() if location else ""
    subject = f"`{code}` at {location}" if code else f"The code at {location or 'an unknown place'}"
    return Guard(f"t2e.check.{number}", kind, f"{subject} {outcome} when it was traced.", submodule=origin.submodule)


def _blocker(error: BaseException, model: nn.Module) -> Blocker:
    """The first cause of an exporter's error, and the place in the model where it arose."""
    while error.__cause__ is not None and not isinstance(error, Error):
        error = error.__cause__
    paths = {id(module): path for path, module in model.named_modules()}
    origin = Origin.of_frames(list(traceback.walk_tb(error.__traceback__))[::-1], paths)
    remedy = (
        "Write this step with tensor operators (torch.where for a branch on values). If you passed exporter=, "
        "leave it out, so that both exporters are tried."
    )
    return Blocker(
        "Python code" if origin.location else "Translation", brief(error), remedy, origin.submodule, origin.location
    )


def _within(seconds: float | None, export: Callable[[], Graph]) -> Graph:
    """Interrupts this thread's Python code when the time is up, on any system and in any thread.

    A deadline checked at each torch call would not do: an export can spend minutes in sympy without making one.
    Nor would a context manager: an interrupt in its own code would leave the watching thread to interrupt for ever.
    """
    thread, finished, lock = threading.get_ident(), threading.Event(), threading.Lock()
    is_running = True

    def watch() -> None:
        wait = seconds
        while not finished.wait(wait):
            with lock:
                if not is_running:
                    return
                raise_in(thread, _OutOfTime)
            wait = 5  # In case a bare `except` swallowed it.

    try:
        threading.Thread(target=watch, daemon=True).start()
        return export()
    finally:
        is_running = False  # Unlike a call, an assignment cannot be interrupted.
        with lock:
            finished.set()
