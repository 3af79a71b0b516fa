"""Writing range guards into a prepared graph."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from ..._core.calls.spec import DATA_CHECK, RANGE_GUARD, Guard
from ..._core.graph.analysis import Source, dependences, static_shape, typed
from ..._core.graph.graph import Graph
from ..._core.graph.guards import first_failure
from ..._core.graph.normalize import forget_shapes
from ..._core.graph.ops import FLOAT, Ops, fresh_names
from ..._core.graph.origin import Origin

_ROWS = range(2048, 255, -1)  # The lengths of row that reduce well, the best first.
_SMALL = 8192  # Elements that one block of GPU threads reduces in about the time of a launch.
_FEW = 2048  # Elements of an output, each of which can work out the report in less time than it takes to store it.


class GuardWriter:
    """Collects the guards of one graph. `nodes` are the graph's own, outside loops and branches.

    Guards change a value of the graph only through `choose`, so that `Graph.without_range_guards` can undo it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.model = typed(graph)
        self.nodes = list(self.model.graph)
        self.sources = dependences(self.model.graph, graph.weights)
        self._names = fresh_names(self.model)
        self._guards: list[tuple[Guard, ir.Value]] = []
        self._maxima: dict[ir.Value, ir.Value] = {}

    @contextmanager
    def writing(self, before: ir.Node | None = None) -> Iterator[Ops]:
        """The nodes go before this one, or else at the end."""
        ops = Ops(self.graph.opset, self._names, before.doc_string if before else None)
        yield ops
        self.model.graph.insert_before(before, ops.nodes) if before else self.model.graph.extend(ops.nodes)

    def add(self, holds: ir.Value, kind: str, message: str) -> None:
        self._guards.append((Guard(f"{RANGE_GUARD}{len(self._guards)}", kind, message), holds))

    def choose(self, ops: Ops, holds: ir.Value, value: ir.Value, otherwise: object) -> ir.Value:
        chosen: ir.Value = ops.Where(holds, value, otherwise)
        ops.nodes[-1].name = f"{RANGE_GUARD}{chosen.name}"
        return chosen

    def absolute_maximum(self, value: ir.Value) -> ir.Value:
        """A float32 scalar. NaN counts as infinity, as a GPU's maximum skips it."""
        if value not in self._maxima:
            with self.writing() as ops:
                wide = ops.cast(value, FLOAT)
                self._maxima[value] = maximum(ops, ops.Where(ops.IsNaN(wide), math.inf, ops.Abs(wide)), value)
        return self._maxima[value]

    def finished(self) -> Graph:
        """The graph with its new guards, which report through the same output as its others, and after them."""
        if not self._guards:
            return self.graph
        engine_spec, outputs = self.graph.engine_spec, self.model.graph.outputs
        results = [value for value in outputs if value.name in {spec.name for spec in engine_spec.outputs}]
        earlier = next((value for value in outputs if value.name == DATA_CHECK), None)
        # Where a call must wait for the GPU anyway, it raises at once, and nothing needs to be NaN.
        fills_nan = earlier is None and all(
            is_float(value) and self.sources[value].shape <= Source.INPUT_SHAPES for value in results
        )
        with self.writing() as ops:
            numbered = enumerate((holds for _, holds in self._guards), len(engine_spec.checks) + 1)
            report = first_failure(ops, list(numbered))
            if earlier is None:
                report.name, report.shape = DATA_CHECK, ir.Shape([1])
                outputs.append(report)
            else:
                self._replace_output(earlier, self.choose(ops, ops.Greater(earlier, 0), earlier, report))
            # Unless it is stored, TensorRT works the report out anew for each element of the outputs.
            is_small = all(shape is not None and math.prod(shape) <= _FEW for shape in map(static_shape, results))
            all_hold = ops.scalar(ops.Less(report if is_small else ops.apart(report), 1))
            for value in results if fills_nan else ():
                self._replace_output(value, self.choose(ops, all_hold, value, math.nan))
        checks = (*engine_spec.checks, *(guard for guard, _ in self._guards))
        forget_shapes(self.model)
        return self.graph.edited(self.model, engine_spec=replace(engine_spec, checks=checks, fills_nan=fills_nan))

    def _replace_output(self, old: ir.Value, new: ir.Value) -> None:
        outputs = self.model.graph.outputs
        outputs[list(outputs).index(old)] = new
        name, old.name = old.name, next(self._names)
        new.name, new.shape = name, old.shape


def maximum(ops: Ops, values: ir.Value, like: ir.Value) -> ir.Value:
    """The greatest of some floats that are not negative, and have the shape of `like`.

    A large tensor is reduced row by row first, which spreads the work over the GPU. The Relu changes no row's result,
    but keeps the two reductions from being merged.
    """
    shape, rank = static_shape(like), len(like.shape or ())
    if shape is not None and (size := math.prod(shape)) > _SMALL:
        # The tensor's own rows come first, as a norm's kernel can then reduce them too.
        row = next((length for length in (shape[-1], *_ROWS) if length in _ROWS and size % length == 0), None)
        rows = ops.reshape(values, size // row, row) if row else ops.in_rows(values) if ops.opset > 10 else values
        values = ops.Relu(ops.ReduceMax(rows, axes=[-1], keepdims=0))
    elif shape is None and rank > 1:
        values = ops.Relu(ops.ReduceMax(values, axes=[rank - 1], keepdims=0))
    elif not rank:  # TensorRT cannot reduce a scalar.
        values = ops.reshape(values, -1)
    greatest: ir.Value = ops.ReduceMax(values, keepdims=0)
    return greatest


def is_float(value: ir.Value | None) -> bool:
    """Not fp8, which holds quantized codes that only DequantizeLinear may read."""
    dtype = value.type.dtype if value is not None and isinstance(value.type, ir.TensorType) else None
    return dtype is not None and dtype.is_floating_point() and dtype.bitwidth > 8


def place_of(node: ir.Node, name: str | None = None) -> str:
    origin = Origin.parse(node.doc_string)
    submodule = f" in submodule {origin.submodule!r}" if origin.submodule else ""
    where = f"at {origin.location}" if origin.location else f"(node {node.name!r})"
    return f"{name or node.op_type}{submodule} {where}"
