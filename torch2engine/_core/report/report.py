"""What a conversion did, and what it proved."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from ...errors import brief
from ..calls.spec import Profile, show_profile, show_sizes
from .shown import Shown


@dataclass(frozen=True)
class Report(Shown):
    """What a conversion did and what it checked. Print it, `save` it as a web page, or take `to_dict()`.

    What runs where:
        engine_share: The share of the example's FLOPs that runs in engines, from 0 to 1.
        left_in_torch: Each `submodule` that stays in PyTorch, with the `reason`.
        precision: The precision of the engine.
        reduced_share: The share of the FLOPs that runs in the precision asked for.
        kept_in_float32: Each `submodule` and `operator` that stays in float32, with the `reason`.

    Speed, measured only on a GPU:
        speedup: How many times faster than PyTorch the module is on the example.
        milliseconds: The two times behind that.

    Accuracy:
        errors: Each output's largest relative L2 error.
        tolerances: The error that each output was allowed. `tolerance` is the largest of them.
        verified_on: Where the converted model ran for that, or None if it was not verified.
        verified_against: What it was compared with.
        checked: The test inputs. `unchecked` lists those that could not be run.

    What the engine takes:
        inputs: Each input's name, type and shape.
        profiles: The smallest, typical and largest size of each dynamic axis.
        static_speed_at: The sizes that have a static profile, and so run as fast as on a static engine.
        conditions: Whatever else a call must satisfy, such as a branch that the model took.

    How it was made:
        exporter, opset, simplified: The exporter that was used, the graph's opset, and whether onnxsim ran.
        rewrites: How often each rewrite and optimization pass applied.
        built_with: The TensorRT that built the engine, or None if none was built.
        from_cache: Whether the engine came from the cache.
        seconds: The time of each stage.
        attempts: Each has a `submodule`, a `strategy`, its `seconds`, and a `failure` that is empty if it passed.
        notes: Anything else worth knowing, in sentences.
    """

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
    reduced_share: float | None = None
    kept_in_float32: Sequence[Mapping[str, str]] = ()
    static_speed_at: Sequence[Mapping[str, int]] = ()
    milliseconds: Mapping[str, float] = field(default_factory=dict)
    speedup: float | None = None
    from_cache: bool = False
    attempts: Sequence[Mapping[str, Any]] = ()
    tolerances: Mapping[str, float] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, mappings and numbers, as JSON holds them."""
        return dict(json.loads(json.dumps(asdict(self))))

    def _too_slow(self) -> Report:
        """For a module whose calls go to PyTorch instead of its engines."""
        ours, theirs = self.milliseconds["converted"], self.milliseconds["PyTorch"]
        reason = f"Its engine is slower: {ours:.3g} ms a call against {theirs:.3g}. It is kept, and save() stores it."
        return replace(self, engine_share=0.0, left_in_torch=[{"submodule": "", "reason": reason}])

    def to_html(self) -> str:
        from .page.pages import conversion_page

        return conversion_page(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})

    @classmethod
    def of_kinds(cls, reports: Mapping[str, Report], notes: Sequence[str]) -> Report:
        """One report for several kinds of call. Its inputs, profiles and speed are those of the first."""
        every = list(reports.values())
        lists = ("conditions", "checked", "unchecked", "notes", "left_in_torch", "kept_in_float32", "attempts")
        joined: dict[str, Any] = {name: [] for name in lists}
        for name in lists:
            for item in (item for each in every for item in getattr(each, name)):
                joined[name] += [item] * (item not in joined[name])
        kinds = [f"Kind {number} of {len(every)}: {signature}" for number, signature in enumerate(reports, 1)]
        joined["notes"] = [*notes, *kinds * (len(every) > 1), *joined["notes"]]
        for name, combine in (("errors", max), ("tolerances", max), ("seconds", sum), ("rewrites", sum)):
            tables = [getattr(each, name) or {} for each in every]
            joined[name] = {key: combine(t[key] for t in tables if key in t) for table in tables for key in table}  # type: ignore[operator]
        share, cached = min(each.engine_share for each in every), all(each.from_cache for each in every)
        return replace(every[0], **joined, engine_share=share, from_cache=cached)

    def __str__(self) -> str:
        proof = f"against {self.verified_against}, on {self.verified_on}, tolerance {self.tolerance or 0:g}"
        share = "" if self.reduced_share is None else f" for {self.reduced_share:.1%} of the FLOPs"
        times = ", ".join(f"{name} {milliseconds:.3g} ms" for name, milliseconds in self.milliseconds.items())
        kept: dict[str, list[str]] = {}
        for layer in self.kept_in_float32:
            kept.setdefault(layer["reason"], []).append(layer["submodule"] or layer["operator"])
        rows: dict[str, Sequence[str]] = {
            "engine": [f"{self.built_with or 'none built'}, {self.precision}{share}{', cached' * self.from_cache}"],
            "in float32": shortened([_layers(reason, layers) for reason, layers in kept.items()]),
            "graph": [f"{self.exporter}, opset {self.opset}, {'simplified' if self.simplified else 'not simplified'}"],
            "rewrites": [f"{name} ({count})" for name, count in self.rewrites.items()],
            "inputs": self.inputs,
            "profiles": [show_profile(profile) for profile in self.profiles],
            "static at": ["; ".join(map(show_sizes, self.static_speed_at))] * bool(self.static_speed_at),
            "conditions": shortened(self.conditions),
            "verified": [proof if self.verified_on else "no"],
            "errors": shortened([f"{name}: {error:.1e}" for name, error in self.errors.items()]),
            "checked": shortened(self.checked),
            "not checked": self.unchecked,
            "in PyTorch": shortened(
                [f"{part['submodule'] or 'the model'}: {part['reason']}" for part in self.left_in_torch]
            ),
            "engine share": [f"{self.engine_share:.0%}"],
            "speed-up": [] if self.speedup is None else [f"{self.speedup:.2f} on the example ({times})"],
            "notes": self.notes,
            "attempts": attempt_lines(self.attempts),
            "time": [", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in self.seconds.items())],
        }
        return as_rows(rows)


def as_rows(rows: Mapping[str, Sequence[str]]) -> str:
    lines = (f"{'' if number else title:<13}{line}" for title, row in rows.items() for number, line in enumerate(row))
    return "\n".join(lines)


def attempt_lines(attempts: Sequence[Mapping[str, Any]]) -> Sequence[str]:
    return shortened([_attempt(number, each) for number, each in enumerate(attempts, 1)])


def _attempt(number: int, attempt: Mapping[str, Any]) -> str:
    part = f"{attempt['submodule']}: " * bool(attempt["submodule"])
    outcome = f"failed. {brief(attempt['failure'], 100)}" if attempt["failure"] else "passed."
    return f"{number}. {part}{attempt['strategy']}, {attempt['seconds']:.1f} s, {outcome}"


def _layers(reason: str, names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return f"{reason}: {', '.join(distinct[:3])}" + (f" and {len(distinct) - 3} more" if len(distinct) > 3 else "")


def shortened(lines: Sequence[str], most: int = 8) -> Sequence[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more, in to_dict()"]
