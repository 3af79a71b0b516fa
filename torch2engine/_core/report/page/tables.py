"""The rows of the page's tables: inputs and outputs, profiles, errors and details."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...calls.spec import TensorSpec, corner, show_sizes
from ..report import Report
from ..snapshot import GraphSnapshot, Interface
from .nodes import GraphItems
from .verdicts import tolerance_of

_LEAST_ERROR = -9  # The errors' scale runs from this power of ten to 1.


@dataclass(frozen=True)
class Row:
    """One tensor. `argument` is the model's argument that holds it, which is all that a fixed argument has."""

    argument: str
    name: str = ""
    dtype: str = ""
    shape: Sequence[int | str] | None = None
    note: str = ""


@dataclass(frozen=True)
class Range:
    """One dynamic axis in one profile."""

    profile: int
    axis: str
    sizes: tuple[int, int, int]

    @property
    def position(self) -> float:
        low, opt, high = self.sizes
        return (opt - low) / (high - low) if high > low else 0.5


@dataclass(frozen=True)
class Tensors:
    """The inputs and outputs of the model, or of one of its engines. `at` has the sizes that the outputs are for."""

    title: str
    inputs: Sequence[Row]
    outputs: Sequence[Row]
    ranges: Sequence[Range]
    at: str


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float
    tolerance: float

    @staticmethod
    def position(value: float) -> float:
        return min(1.0, max(0.0, 1 - math.log10(value) / _LEAST_ERROR)) if value > 0 else 0.0


@dataclass
class Section:
    """What the page says of one kind of call."""

    title: str
    report: Report | None
    tensors: list[Tensors] = field(default_factory=list)

    @property
    def errors(self) -> list[OutputError]:
        report = self.report
        return [OutputError(n, error, tolerance_of(report, n)) for n, error in report.errors.items()] if report else []


def tensors_of(
    title: str, interface: Interface, graph: GraphSnapshot | None = None, items: GraphItems | None = None
) -> Tensors:
    engine_spec = interface.engine_spec
    specs = {spec.name: spec for spec in engine_spec.inputs}

    def input_row(argument: str, spec: TensorSpec) -> Row:
        note = ""
        if spec.name in engine_spec.shape_inputs:
            low, _, high = engine_spec.values[spec.name]
            note = f"sets a shape, from {list(low)} to {list(high)}"
        return Row(argument, spec.name, spec.dtype, [size if size != "" else "?" for size in spec.shape], note)

    def output_row(spec: TensorSpec) -> Row:
        built = graph.output_shapes.get(spec.name) if graph else None
        shape = items.output(spec.name) if items else None
        if shape is None and built is not None:
            shape = [str(size) if size >= 0 else "?" for size in built]
        return Row("", spec.name, spec.dtype, shape and [int(size) if size.isdigit() else size for size in shape])

    inputs = []
    for argument, names, sketch in interface.arguments:
        rows = [input_row(argument, specs[name]) for name in names if name in specs]
        inputs += rows or [Row(argument, note=f"fixed at {sketch}")]
    profiles = enumerate(engine_spec.profiles, 1)
    ranges = [Range(number, axis, sizes) for number, profile in profiles for axis, sizes in profile.items()]
    at = show_sizes(corner(engine_spec.profiles[0], 1))
    return Tensors(title, inputs, list(map(output_row, engine_spec.outputs)), ranges, at)


def details_of(report: Report) -> dict[str, Sequence[str]]:
    kept: dict[str, dict[str, None]] = {}
    for layer in report.kept_in_float32:
        kept.setdefault(layer["reason"], {})[layer["submodule"] or layer["operator"]] = None
    simplified = "simplified by onnxsim" if report.simplified else "not simplified"
    rows = {
        "Engine": [report.built_with or "none was built"],
        "Graph": [f"{report.exporter}, opset {report.opset}, {simplified}"] * bool(report.opset),
        "Rewrites": [", ".join(f"{name} ({count})" for name, count in report.rewrites.items())] * bool(report.rewrites),
        "Kept in float32": [f"{', '.join(names)} ({reason})" for reason, names in kept.items()],
        "Static profiles": [f"{show_sizes(sizes)} has kernels of its own" for sizes in report.static_speed_at],
        "Conditions": report.conditions,
        "Notes": report.notes,
    }
    return {title: lines for title, lines in rows.items() if lines}
