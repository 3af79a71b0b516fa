"""What a verification works on, and what it finds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._core.arrays import Array
from .._core.calls.spec import BrokenAssumption, Guard
from .._core.report.report import Report
from ..errors import VerificationError

LARGEST = "the largest shapes"
DECLINED = "it runs in PyTorch"
TOO_SMALL = "is so small that zeros would pass for it"


@dataclass(frozen=True)
class TestInput:
    label: str
    arrays: Sequence[Array]
    expected: Sequence[Array]
    is_sample: bool
    must_pass: bool = False  # Even a guard on the data may not refuse it.
    may_be_refused: bool = False  # Only a wrong result fails it. A refusal is an error that the user would see too.


@dataclass
class Findings:
    """What a verification that passed has to say."""

    tolerance: float
    errors: dict[str, float] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tolerances: dict[str, float] = field(default_factory=dict)  # Of each output.


class MismatchError(VerificationError):
    """The result for a test input was wrong, or `refused`. `diagnose` turns it into the error that the user sees."""

    def __init__(self, test_input: TestInput, problem: str, tolerances: Sequence[float], refused: bool = False) -> None:
        super().__init__(f"On {test_input.label}: {problem}")
        self.test_input, self.problem = test_input, problem
        self.tolerances = tolerances  # Of each output.
        self.tolerance = max(tolerances)  # That of the output at fault, where one is known.
        self.refused = refused
        self.error = math.inf  # The largest of the outputs' errors, each scaled to `tolerance`.
        self.is_simulated = False  # Whether the result came from a simulation of rounding, and not from an engine.
        self.passes_simulation = False  # Whether the original is right with its layers rounded, but exact sums.
        self.overflowed = False  # Whether an output has NaN or infinity that it should not.
        self.is_behind_ties = False  # Whether each wrong output derives from a choice that rounding could turn.

    @property
    def guard(self) -> Guard | None:
        """The guard that refused the input, if one did."""
        return self.__cause__.guard if isinstance(self.__cause__, BrokenAssumption) else None

    @property
    def leaves_the_path(self) -> bool:
        """Whether only a synthetic call was refused, for taking another way through the model's Python code."""
        return self.refused and not self.test_input.is_sample and (self.guard is None or self.guard.kind != "bound")


def warnings_for(report: Report) -> list[str]:
    """Sentences for the gaps in a verification that a user would not expect."""
    found = [
        f"{note}. To verify it, use an example that gives larger values, or pass verify=function to compare "
        "results yourself."
        for note in report.notes
        if note.endswith(TOO_SMALL)
    ]
    untested = (line for line in report.unchecked if line.startswith(LARGEST) and DECLINED not in line)
    return found + [
        f"Nothing was verified at {line} Add a sample of that size, or narrow the profile." for line in untested
    ]
