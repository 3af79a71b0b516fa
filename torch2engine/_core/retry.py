"""Failures that another attempt may overcome. Explaining one is slow, so it waits until all have failed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import BuildError, Error, ExportError, VerificationError, brief

if TYPE_CHECKING:
    from .._verify.verifier import MismatchError

EXPORT, ONNXSIM, REWRITE, PRECISION, TENSORRT = "export", "onnxsim", "a rewrite", "precision", "TensorRT"
_PROGRESS = (ExportError, BuildError, VerificationError)


@dataclass
class AttemptFailed(Exception):
    """`kind` is the class of the error that `explain` gives, and `step` the step at fault."""

    kind: type[Error]
    step: str
    summary: str
    explain: Callable[[], Error]
    is_rounding: bool = False  # The engine ran, and only it gave other numbers.
    mismatch: MismatchError | None = None

    @property
    def on_sample(self) -> bool:
        return self.mismatch is not None and self.mismatch.test_input.is_sample

    @classmethod
    def of(cls, error: Error) -> AttemptFailed:
        kind = next(kind for kind in _PROGRESS if isinstance(error, kind))
        return cls(kind, EXPORT if kind is ExportError else REWRITE, str(error), lambda: error)

    @property
    def is_final(self) -> bool:
        """Whether the same exporter's graph would fail again without onnxsim."""
        return self.is_rounding or self.step in (EXPORT, "timeout")

    def __str__(self) -> str:
        return brief(self.summary.replace("\n", " "), 300)


def final_error(failures: Mapping[str, AttemptFailed]) -> Error:
    """The error of the exporter that came furthest, with a word on the other."""
    best = max(failures, key=lambda name: _PROGRESS.index(failures[name].kind))
    error = failures[best].explain()
    others = [f"With the {name} exporter: {failure}" for name, failure in failures.items() if name != best]
    error.args = ("\n".join([str(error), *others]),)
    narrow = (name for name, failure in failures.items() if failure.mismatch and failure.mismatch.leaves_the_path)
    error._right_on_the_samples = next(narrow, "").partition(" ")[0]
    return error
