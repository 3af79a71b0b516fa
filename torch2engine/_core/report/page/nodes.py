"""A graph's nodes as items of the picture, each under the submodule that it came from."""

from __future__ import annotations

import contextlib
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ...arrays import Array, Shape
from ...calls.spec import RANGE_GUARD, EngineSpec, corner
from ...graph.analysis import producer, static_shape, static_values, typed
from ...graph.flops import flops_of
from ...graph.graph import Graph, operands
from ...graph.operators import COMPUTE_OPS
from ...graph.ops import ACCUMULATES
from ...graph.origin import Origin
from ...graph.shapes import InferredShapes
from ..snapshot import GraphSnapshot
from .items import Item, Path, divide, source_line, split

_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}
_SCOPES = "pkg.torch.onnx.name_scopes"  # Where torch's dynamo exporter lists the submodules around a node.
_GUARDS = ("(guards)",)
_MOST_VALUES = 6


class GraphItems:
    """Adds a graph to the picture, under `root`. `estimated` counts the layers whose FLOPs lack a shape."""

    def __init__(self, snapshot: GraphSnapshot, root: Item, shows_code: bool = False, colour: str = "") -> None:
        self.root, self.estimated = root, 0
        self._spec = snapshot.interface.engine_spec
        self._items: dict[ir.Node, Item] = {}
        self._shapes: dict[str, Shape] = {}
        self._values: dict[str | None, ir.Value] = {}
        graph = Graph(snapshot.skeleton, {}, self._spec)
        if graph.lacks_graph:
            return
        try:
            model = typed(graph)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = graph.edit()
        with contextlib.suppress(Exception):  # A graph that was refused may be wrong in any way. Shapes are optional.
            unknown = {spec.name for spec in self._spec.inputs} - set(self._spec.values)
            self._shapes = InferredShapes(_inputs(self._spec), unknown).infer(graph).shapes
        nodes = [node for node in model.graph.all_nodes() if node.op_type != "Constant"]
        self._values = {value.name: value for node in nodes for value in node.outputs}
        self._paths = _paths(nodes, _guard_nodes(model.graph, self._spec))
        for node in nodes:
            item = self._items[node] = root.at(self._paths[node]).add(self._item(node, colour))
            item.code = source_line(item.location) if shows_code else ""
        if _GUARDS in self._paths.values():
            root.at(_GUARDS).kind = "checks of each call's values"
        weights = {value.name for value in model.graph.inputs} - {spec.name for spec in self._spec.inputs}
        self._add_boundaries(static_values(model, weights))
        self._add_rewrites(snapshot)

    def named(self, name: str) -> Item | None:
        return next((item for node, item in self._items.items() if node.name == name), None)

    def output(self, name: str) -> list[str] | None:
        """The shape of one of the graph's results, if its rank is known."""
        return self._sizes(self._values[name]) if name in self._values else None

    def add_times(self, layers: Sequence[tuple[Sequence[str], float]]) -> None:
        """A layer that TensorRT has fused from several nodes divides its time among them."""
        by_name = {node.name: item for node, item in self._items.items()}
        for names, milliseconds in layers:
            items = [by_name[name] for name in names if name in by_name]
            if not items:
                items = [self.root.at(["(other layers)"])]
                items[0].colour = "other"
            divide(items, "time", milliseconds)

    def _item(self, node: ir.Node, colour: str) -> Item:
        precision = _precision(node)
        item = Item(node.op_type, colour=colour or precision, is_node=True, sizes={"nodes": 1})
        item.location = Origin.parse(node.doc_string).location
        if node.op_type in COMPUTE_OPS and len(node.inputs) > 1 and node.outputs:
            self.estimated += any(value and self._shape(value) is None for value in (*node.inputs[:2], node.outputs[0]))
            with contextlib.suppress(IndexError):  # Its operands have ranks that it cannot take.
                item.sizes["flops"] = flops_of(node, self._shape)
        item.facts = {
            "Inputs": [self._show(value) for value in node.inputs[:_MOST_VALUES] if value is not None],
            "Outputs": [self._show(value) for value in node.outputs[:_MOST_VALUES] if value.name],
            "ONNX node": [node.name or ""],
        }
        return item

    def _shape(self, value: ir.Value) -> Shape | None:
        return self._shapes.get(str(value.name), static_shape(value))

    def _sizes(self, value: ir.Value) -> list[str] | None:
        if (shape := self._shape(value)) is not None:
            return list(map(str, shape))
        return None if value.shape is None else [str(s) if isinstance(s, int) else "?" for s in value.shape]

    def _show(self, value: ir.Value) -> str:
        sizes = self._sizes(value)
        return f"{_type(value) or 'unknown'}[{'…' if sizes is None else ', '.join(sizes)}]"

    def _add_boundaries(self, constants: set[ir.Value]) -> None:
        """Each submodule's inputs and outputs are the values that cross its edge, but for weights and sizes."""
        crossing: dict[tuple[Path, str], dict[ir.Value, None]] = defaultdict(dict)
        for node, path in self._paths.items():
            for value in (each for each in node.inputs if each is not None and each not in constants):
                if _type(value) in ("int64", "int32", "bool") and len(self._sizes(value) or ()) < 2:
                    continue
                source = self._paths.get(value.producer(), ())  # type: ignore[arg-type]
                shared = sum(itertools.takewhile(bool, map(operator.eq, source, path)))
                is_result = path != _GUARDS or str(node.name).startswith(RANGE_GUARD)
                for title, inner in (("Inputs", path), ("Outputs", source if is_result else ())):
                    for depth in range(shared + 1, len(inner) + 1):
                        crossing[inner[:depth], title][value] = None
        for spec in self._spec.outputs:
            if (result := self._values.get(spec.name)) is not None:
                path = self._paths[result.producer()]  # type: ignore[index]
                for depth in range(len(path) + 1):
                    crossing[path[:depth], "Outputs"][result] = None
        self.root.facts["Inputs"] = [str(spec) for spec in self._spec.inputs[:_MOST_VALUES]]
        for (path, title), values in sorted(crossing.items(), key=lambda entry: entry[0][1]):
            more = [f"and {len(values) - _MOST_VALUES} more"] * (len(values) > _MOST_VALUES)
            self.root.at(path).facts[title] = [*map(self._show, list(values)[:_MOST_VALUES]), *more]

    def _add_rewrites(self, snapshot: GraphSnapshot) -> None:
        """The nodes that a rewrite wrote have the origin of the node that it replaced."""
        written: dict[str | None, list[Item]] = defaultdict(list)
        for node, item in self._items.items():
            if str(node.name).startswith("t2e.") and not str(node.name).startswith(RANGE_GUARD):
                written[node.doc_string].append(item)
        for site in snapshot.rewrite_sites:
            if site.origin:
                items = written.get(site.origin) or [self.root.nearest(split(Origin.parse(site.origin).submodule))]
            else:
                value = self._values.get(site.value)
                items = [self._items[value.producer()] if value else self.root]  # type: ignore[index]
            for item in items:
                item.note("Rewrites", f"{site.rewrite} ({site.operator})")


def _inputs(engine_spec: EngineSpec) -> list[Array]:
    """At the sizes that the first profile is tuned for. An axis that has no profile is taken as 1."""
    axes = {size: 1 for spec in engine_spec.inputs for size in spec.shape if isinstance(size, str)}
    own = {axis: 1 for axis in axes if axis not in engine_spec.related} | corner(engine_spec.profiles[0], 1)
    return [
        np.array(engine_spec.values[spec.name][1], spec.dtype).reshape(spec.sized(own))
        if spec.name in engine_spec.values
        else np.broadcast_to(False, spec.sized(own))
        for spec in engine_spec.inputs
    ]


def _type(value: ir.Value | None) -> str:
    with contextlib.suppress(TypeError):
        return value.dtype.numpy().name if value is not None and value.dtype is not None else ""
    return ""


def _precision(node: ir.Node) -> str:
    """A layer whose operand is dequantized runs on the quantized one."""
    source = producer(node.inputs[0], "DequantizeLinear") if node.op_type in COMPUTE_OPS and node.inputs else None
    types = [_type(value) for value in (*node.outputs, *node.inputs, *(source.inputs if source else ()))]
    if source or node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return "fp8" if any(each.startswith("float8") for each in types) else "int8"
    types = ["float16"] if ACCUMULATES in node.metadata_props else types
    return next((_PRECISIONS[each] for each in types if each in _PRECISIONS), "other")


def _guard_nodes(graph: ir.Graph, engine_spec: EngineSpec) -> set[ir.Node]:
    """The nodes that the results do not need. A range guard's own node only passes on its second input."""
    guards, names = set(graph) if engine_spec.checks else set(), {spec.name for spec in engine_spec.outputs}
    needed: set[ir.Value | None] = {value for value in graph.outputs if value.name in names}
    for node in reversed(graph):
        if str(node.name).startswith(RANGE_GUARD):
            needed.update(node.inputs[1:2])
        elif needed.intersection(node.outputs):
            needed.update(operands(node))
            guards.discard(node)
    return guards


def _paths(nodes: Sequence[ir.Node], guards: set[ir.Node]) -> dict[ir.Node, Path]:
    """A node that names no submodule goes with a node that it reads, or else with one that reads it."""
    known = {node: path for node in nodes if (path := _own_path(node)) is not None}
    known = dict.fromkeys(guards, _GUARDS) | known
    for node in nodes:
        sources = (known.get(value.producer()) for value in node.inputs if value is not None)  # type: ignore[arg-type]
        if node not in known and (path := next((each for each in sources if each is not None), None)) is not None:
            known[node] = path
    for node in reversed(nodes):
        known.setdefault(node, next((known[each] for each in node.successors() if each in known), ()))
    return {node: known[node] for node in nodes}


def _own_path(node: ir.Node) -> Path | None:
    """From its origin, or in an ONNX file from what the exporters leave: scopes, or a name such as /a/a.0/Conv."""
    if (origin := Origin.parse(node.doc_string)).doc == node.doc_string:
        return split(origin.submodule)
    if len(scopes := re.findall(r"'([^']*)'", node.metadata_props.get(_SCOPES, ""))) > 1:
        return split(scopes[-2])
    if "/" not in (node.name or ""):
        return None
    path: Path = ()
    for scope in map(split, str(node.name).split("/")[:-1]):
        path += scope[1:] if len(scope) > 1 and path[-1:] == scope[:1] else scope
    return path
