"""Failures that another attempt may overcome. Explaining one is slow, so it waits until all have failed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ._graph.graph import Graph
from ._verify import blame
from ._verify.judge import Judge, MismatchError, Run
from .errors import BuildError, Error, ExportError, VerificationError, brief

_PROGRESS = (ExportError, BuildError, VerificationError)


@dataclass
class Setback(Exception):
    """`kind` is the class of the error that `explain` gives, and `step` the step at fault."""

    kind: type[Error]
    step: str
    summary: str
    explain: Callable[[], Error]
    is_rounding: bool = False  # The engine ran, and only it gave other numbers.
    mismatch: MismatchError | None = None

    @property
    def on_sample(self) -> bool:
        return self.mismatch is not None and self.mismatch.trial.is_sample

    @classmethod
    def of(cls, error: Error) -> Setback:
        kind = next(kind for kind in _PROGRESS if isinstance(error, kind))
        return cls(kind, blame.EXPORT if kind is ExportError else blame.REWRITE, str(error), lambda: error)

    @property
    def is_final(self) -> bool:
        """Whether the same exporter's graph would fail again without onnxsim."""
        return self.is_rounding or self.step in (blame.EXPORT, "timeout")

    def __str__(self) -> str:
        return brief(self.summary.replace("\n", " "), 300)


def wrong_result(
    mismatch: MismatchError, steps: Mapping[str, Graph], judge: Judge, build: Callable[[Graph], Run] | None = None
) -> Setback:
    """`build` is given where the trial ran on a GPU."""
    step = blame.guilty_step(mismatch, steps, judge, ran_on_gpu=build is not None)
    explain = functools.partial(blame.explain, mismatch, step, steps, judge, build)
    is_rounding = step == blame.TENSORRT and mismatch.__cause__ is None
    return Setback(VerificationError, step, mismatch.summary, explain, is_rounding, mismatch)


def final_error(setbacks: Mapping[str, Setback]) -> Error:
    """The error of the exporter that came furthest, with a word on the other."""
    best = max(setbacks, key=lambda name: _PROGRESS.index(setbacks[name].kind))
    error = setbacks[best].explain()
    others = [f"With the {name} exporter: {setback}" for name, setback in setbacks.items() if name != best]
    error.args = ("\n".join([str(error), *others]),)
    narrow = (name for name, setback in setbacks.items() if setback.mismatch and setback.mismatch.leaves_the_path)
    error._right_on_the_samples = next(narrow, "").partition(" ")[0]
    return error
