"""The library's errors and its warning."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._core.report.failure_report import FailureReport
    from ._core.report.snapshot import FailureSnapshot

OUT_OF_MEMORY = re.compile(r"out.?of.?memory|cudaErrorMemoryAllocation|cudaError 2\b|CUDA error 2\b", re.IGNORECASE)


@dataclass(frozen=True)
class Blocker:
    """One place in a model that stops its conversion.

    Attributes:
        operator: The torch or ONNX operator there.
        reason: Why it does not convert.
        remedy: What to try.
        submodule: Its submodule's name, as in `named_modules`, if known.
        location: The file and line of the model's source, if known.
        node: The name of its ONNX node, if it has one.
        reproducer: The path of a small ONNX file that fails in the same way, if one was written.
    """

    operator: str
    reason: str
    remedy: str
    submodule: str = ""
    location: str = ""
    node: str = ""
    reproducer: str = ""

    def __str__(self) -> str:
        place = f" in submodule {self.submodule!r}" if self.submodule else ""
        place += f" at {self.location}" if self.location else ""
        place += f" (node {self.node!r})" if self.node else ""
        lines = [f"{self.operator}{place}: {self.reason}", f"Remedy: {self.remedy}"]
        if self.reproducer:
            lines.append(f"Smallest failing graph: {self.reproducer}")
        return "\n    ".join(lines)


class Error(Exception):
    """The base class of every error that torch2engine raises.

    Attributes:
        summary: The message, without the blockers.
        blockers: A `Blocker` for each place at fault, where those are known.
    """

    _right_on_the_samples = ""  # The exporter, if any, whose graph failed only by refusing a made-up shape.
    _snapshot: FailureSnapshot | None = None

    def __init__(self, message: str, blockers: Sequence[Blocker] = ()) -> None:
        super().__init__("\n  - ".join([message, *map(str, blockers)]))
        self.summary = message
        self.blockers = tuple(blockers)

    @property
    def report(self) -> FailureReport:
        """The error with the attempts that led to it. `error.report.save("report.html")` shows it on the model."""
        from ._core.report.failure_report import FailureReport

        return FailureReport.of(self)


class ExportError(Error):
    """The model could not be turned into an ONNX graph."""


class BuildError(Error):
    """TensorRT could not turn the graph into a working engine."""


class VerificationError(Error):
    """The converted model does not give the original's results."""


class InputError(Error, ValueError):
    """An option is not allowed, or a call is one that the engine cannot answer. The module still works afterwards."""


class LoadError(Error):
    """A file is missing, damaged or too new, or does not fit the model or the machine."""


class EnvironmentProblem(Error):
    """A library, driver or GPU is missing or does not work, or memory or disk space has run out."""


class ConversionWarning(UserWarning):
    """The result is right, but does not run as asked: not wholly in an engine, or slower than the original."""


def brief(error: BaseException | str, limit: int = 400) -> str:
    """Another library's error as one short line."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    line = " ".join(text.strip().split("\n\n")[0].split())
    return line if len(line) <= limit else line[:limit] + "..."
