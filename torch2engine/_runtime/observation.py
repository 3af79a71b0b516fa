"""Looking inside a graph: at its shapes, and at its values by running it on ONNX Runtime with more outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from .._core.arrays import Array, Calls, Shape
from .._core.graph.analysis import typed
from .._core.graph.graph import Graph, all_nodes
from .._core.graph.ops import Ops, fresh_names
from .._core.graph.shapes import InferredShapes
from .._core.progress import log
from ..errors import EnvironmentProblem, Error, InputError
from .on_onnxruntime import CpuSession


def _tensors(model: ir.Model) -> list[ir.Value]:
    return [v for node in model.graph for v in node.outputs if v.name and isinstance(v.type, ir.TensorType)]


def observe_values(graph: Graph, arrays: Sequence[Array], names: Collection[str] | None = None) -> dict[str, Array]:
    """The named values, or all, in the order in which they are computed. Empty if the graph does not run."""
    model = typed(graph)
    wanted = [value for value in _tensors(model) if names is None or value.name in names]
    if not wanted:
        return {}
    model.graph.outputs[:] = wanted
    try:
        return CpuSession(graph.edited(model)).run(arrays)
    except Error:
        return {}


class Shapes:
    """The shapes of a graph's values on some calls, worked out when they are first asked for.

    Shape inference gives them. Only one that depends on the data takes a run on ONNX Runtime.
    """

    def __init__(self, graph: Graph, calls: Callable[[], Calls]) -> None:
        self._calls = calls
        self._tables: list[InferredShapes] | None = None
        self._unrunnable: list[InferredShapes] = []
        self._graph, self._is_current, self._has_run = graph, False, False

    def follow(self, graph: Graph) -> None:
        """Moves on to a rewritten form of the graph. What is known of the values that it kept stays."""
        if graph is not self._graph:
            self._graph, self._is_current, self._has_run = graph, False, False
            names = {name for node in all_nodes(graph.skeleton.graph) for name in node.output} if self._tables else ()
            for table in self._tables or ():
                table.keep_only(names)

    @property
    def tables(self) -> list[InferredShapes]:
        """One for each call."""
        if self._tables is None:
            self._tables = [InferredShapes(arrays) for arrays in self._calls()]
        for table in () if self._is_current else self._tables:
            table.infer(self._graph)
        self._is_current = True
        return self._tables

    def of(self, name: str | None) -> list[Shape]:
        """On each call that the graph takes."""
        lacking = [table for table in self.tables if name not in table.shapes and table not in self._unrunnable]
        if lacking and not self._has_run and any(name in node.output for node in self._graph.skeleton.graph.node):
            log.info("The shape of %r cannot be inferred, so the graph runs on ONNX Runtime.", name)
            self._has_run = True
            self._run(lacking)
        return [table.shapes[name] for table in self.tables if name in table.shapes]

    def value_on_example(self, name: str) -> Array | None:
        known = self.tables[0].contents(name)
        return observe_values(self._graph, self.tables[0].arrays, [name]).get(name) if known is None else known

    def _run(self, tables: Sequence[InferredShapes]) -> None:
        model = typed(self._graph)
        ops = Ops(self._graph.opset, fresh_names(model))
        unknown = [value for value in _tensors(model) if any(value.name not in table.shapes for table in tables)]
        measured = {str(value.name): ops.Shape(value) for value in unknown}
        for shape in measured.values():
            shape.shape = ir.Shape([None])
        model.graph.extend(ops.nodes)
        model.graph.outputs[:] = measured.values()
        session = None
        for table in tables if measured else ():
            try:
                session = session or CpuSession(self._graph.edited(model))
                results = session.run(table.arrays)
            except EnvironmentProblem:
                return  # A later form of the graph may load.
            except InputError:
                self._unrunnable.append(table)
            else:
                table.shapes.update({name: tuple(results[shape.name].tolist()) for name, shape in measured.items()})
