"""What `accelerate` did to a program, and where the program's time goes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from .report import Report, as_rows, shortened
from .shown import Shown


@dataclass(frozen=True)
class PartReport:
    """One method on engines. The shares are of `run`'s time, and `engines` has a report for each kind of call."""

    name: str
    calls: int
    share_before: float
    share_after: float
    milliseconds_before: float
    milliseconds_after: float
    engines: Sequence[Report] = ()

    def __str__(self) -> str:
        engines, calls = len(self.engines), self.calls
        return (
            f"{self.name or 'forward'}: {self.share_before:.0%} of the time before "
            f"({self.milliseconds_before:.3g} ms), {self.share_after:.0%} after ({self.milliseconds_after:.3g} ms); "
            f"{calls} call{'s' * (calls != 1)}, {engines} engine{'s' * (engines != 1)}"
        )


@dataclass(frozen=True)
class ProgramReport(Shown):
    """What `accelerate` did to a program. Print it, `save` it as a web page, or take `to_dict()`.

    Attributes:
        parts: Each method that runs on engines, with its share of the time before and after.
        left_in_torch: Each `submodule` that stays in PyTorch, with the `reason`.
        missed: The calls that have run in PyTorch since, each with a `submodule`, a `reason` and the number of `calls`.
        milliseconds: The time of `run`, "before" and "after". `measured_on` says where.
        result: How `run`'s result compared before and after.
        seconds: The time that `accelerate` took.
    """

    parts: Sequence[PartReport]
    left_in_torch: Sequence[Mapping[str, str]] = ()
    milliseconds: Mapping[str, float] = field(default_factory=dict)
    measured_on: str = ""
    result: str = ""
    seconds: float = 0.0
    missed: Sequence[Mapping[str, Any]] = ()

    @property
    def speedup(self) -> float:
        """How many times faster `run` has become."""
        return self.milliseconds["before"] / self.milliseconds["after"]

    @property
    def engine_share(self) -> float:
        """The share of `run`'s time in PyTorch that engines have taken over."""
        return min(1.0, sum(part.share_before for part in self.parts))

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, mappings and numbers, as JSON holds them."""
        return dict(json.loads(json.dumps(asdict(self))))

    def to_html(self) -> str:
        from .page.pages import program_page

        return program_page(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> ProgramReport:
        parts = [
            PartReport(**{**each, "engines": list(map(Report.from_dict, each["engines"]))}) for each in data["parts"]
        ]
        return cls(**{**{item.name: data[item.name] for item in fields(cls) if item.name in data}, "parts": parts})

    def __str__(self) -> str:
        before, after = self.milliseconds["before"], self.milliseconds["after"]
        outside = max(0.0, 1 - sum(part.share_after for part in self.parts))
        left = [f"{each['submodule'] or 'forward'}: {each['reason']}" for each in self.left_in_torch]
        missed = [f"{each['submodule'] or 'forward'}: {each['calls']}, as {each['reason']}" for each in self.missed]
        return as_rows(
            {
                "run": [
                    f"{before:.4g} ms before, {after:.4g} ms after ({self.speedup:.2f} times), on {self.measured_on}"
                ],
                "on engines": shortened(list(map(str, sorted(self.parts, key=lambda part: -part.share_before))), 12),
                "elsewhere": [f"{1 - self.engine_share:.0%} of the time before, {outside:.0%} after"],
                "in PyTorch": shortened(left),
                "result": [self.result],
                "missed calls": shortened(missed) or ["none"],
                "time": [f"{self.seconds:.1f} s"],
            }
        )
