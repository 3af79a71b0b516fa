"""What a conversion did, and what it proved."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ._calls.contract import Profile, show_profile


@dataclass(frozen=True)
class Report:
    """Print it, or take `to_dict()`. `errors` has each output's largest error, on what `verified_on` names."""

    exporter: str
    opset: int
    simplified: bool
    precision: str
    inputs: Sequence[str]
    profiles: Sequence[Profile]
    built_with: str | None = None
    rewrites: Mapping[str, int] = field(default_factory=dict)
    conditions: Sequence[str] = ()
    verified_on: str | None = None
    verified_against: str | None = None
    tolerance: float | None = None
    errors: Mapping[str, float] = field(default_factory=dict)
    checked: Sequence[str] = ()
    unchecked: Sequence[str] = ()
    notes: Sequence[str] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)
    engine_share: float = 1.0
    left_in_torch: Sequence[Mapping[str, str]] = ()

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, mappings and numbers, as JSON holds them."""
        return dict(json.loads(json.dumps(asdict(self))))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})

    def __str__(self) -> str:
        proof = f"against {self.verified_against}, on {self.verified_on}, tolerance {self.tolerance or 0:g}"
        rows: dict[str, Sequence[str]] = {
            "engine": [f"{self.built_with or 'none built'}, {self.precision}"],
            "graph": [f"{self.exporter}, opset {self.opset}, {'simplified' if self.simplified else 'not simplified'}"],
            "rewrites": [f"{name} ({count})" for name, count in self.rewrites.items()],
            "inputs": self.inputs,
            "profiles": [show_profile(profile) for profile in self.profiles],
            "conditions": _shortened(self.conditions),
            "verified": [proof if self.verified_on else "no"],
            "errors": _shortened([f"{name}: {error:.1e}" for name, error in self.errors.items()]),
            "checked": _shortened(self.checked),
            "not checked": self.unchecked,
            "in PyTorch": _shortened(
                [f"{part['submodule'] or 'the model'}: {part['reason']}" for part in self.left_in_torch]
            ),
            "engine share": [f"{self.engine_share:.0%}"],
            "notes": self.notes,
            "time": [", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in self.seconds.items())],
        }
        lines = (
            f"{'' if number else title:<13}{line}" for title, row in rows.items() for number, line in enumerate(row)
        )
        return "\n".join(lines)


def _shortened(lines: Sequence[str], most: int = 8) -> Sequence[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more, in to_dict()"]
