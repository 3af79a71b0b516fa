"""The form that every rewrite has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import onnx_ir as ir

from ..._core.arrays import Array, Shape
from ..._core.calls.spec import SEED, SEED_SHAPE, Guard
from ..._core.graph.analysis import Dependence, Source, constant, static_shape
from ..._core.graph.graph import Graph
from ..._core.graph.ops import NodeOps
from ..._core.graph.origin import Origin
from ..._core.graph.overlap import racing_operands
from ..._runtime.observation import Shapes

ANY_OPERATOR = "*"
PAIRWISE_ITEMS = 16384

_Answer = TypeVar("_Answer")
Replacement = ir.Value | Sequence[ir.Value | None] | None
Apply = Callable[[ir.Node, "RewriteContext"], Replacement]


class NotHereError(Exception):
    """The rewrite lacks something that it needs at this node, and leaves the node as it is."""


@dataclass(frozen=True)
class Rewrite:
    """`apply(node, ctx)` gives the values that replace the node's outputs, or None to leave it.

    With `lacking`, it is used only for a TensorRT variant that lacks that feature.
    """

    name: str
    operators: tuple[str, ...]
    apply: Apply
    lacking: str | None = None


def rewrite(*operators: str, name: str, lacking: str | None = None) -> Callable[[Apply], Rewrite]:
    """`name` goes into reports and saved files, and some names change how a file loads, so it must never change."""
    return lambda apply: Rewrite(name, operators, apply, lacking)


@dataclass(frozen=True)
class Limits:
    max_loop_steps: int = 1000
    max_items: int | None = None


@dataclass(frozen=True, eq=False)
class Rewriting:
    """What carries over from one pass over a graph to the next.

    `shapes` are those on some samples, the example first, and `largest` those at each profile's largest inputs.
    `lineage` has, for each value that a rewrite wrote, the values of the first graph that it stands in for.
    `is_faster` says whether a layer is faster with a rewrite than without, or gives None if that cannot be timed.
    """

    shapes: Shapes
    largest: Shapes
    limits: Limits
    keep_opset: bool
    lineage: dict[str, frozenset[str]] = field(default_factory=dict)
    is_faster: Callable[[Rewrite, ir.Node], bool | None] = lambda rewrite, node: None


@dataclass(frozen=True, eq=False)
class ShapeInfo:
    """What one pass over a graph knows of it, and the guards that the pass adds."""

    graph: Graph
    rewriting: Rewriting
    sources: Mapping[str | None, Dependence]
    checks: list[tuple[Guard, ir.Value]] = field(default_factory=list)
    answers: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def races(self) -> dict[str | None, list[int]]:
        return racing_operands(self.graph)


def _with_results(nodes: Sequence[ir.Node]) -> list[ir.Node | ir.Value]:
    return [*nodes, *(value for node in nodes for value in node.outputs)]


class RewriteContext(NodeOps):
    """Writes the nodes that replace one node, and answers questions about the values around it."""

    def __init__(self, node: ir.Node, info: ShapeInfo, names: Iterator[str], root: ir.Graph) -> None:
        super().__init__(node, info.graph.opset, names)
        self.limits = info.rewriting.limits
        self.checks: list[tuple[Guard, ir.Value]] = []
        self._info = info
        self.can_check = node.graph is root
        self._root = root

    @property
    def is_from_pytorch(self) -> bool:
        """Whether an exporter wrote the node for a torch function. If not, an ONNX file or a rewrite did."""
        doc = self._node.doc_string
        return doc == Origin.parse(doc).doc and not str(self._node.name).startswith("t2e.")

    def again(self, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """The node itself, with other inputs and attributes. Its name and its marks stay, as later steps read them."""
        result: ir.Value = self.add(self._node.op_type, *inputs, **{**self._node.attributes, **attributes})
        self.nodes[-1].name = self._node.name
        self.nodes[-1].metadata_props.update(self._node.metadata_props)
        return result

    def adopt(self, nodes: Sequence[ir.Node]) -> None:
        """Takes over nodes from a subgraph, where their names had to be unique only among themselves."""
        taken = {each.name for each in _with_results([*self._root.all_nodes(), *self.nodes])}
        for each in _with_results(nodes):
            if each.name and each.name in taken:
                each.name = next(self._names)
        self.nodes += nodes

    def reduced_axes(self) -> list[int]:
        """The axes of a reduction, from 0 up, at any opset."""
        axes = list(self.attribute("axes", ()) if self.operand(1) is None else self.known(self.operand(1)))
        rank = self.rank(self.operand(0))
        if not (axes and rank):
            return [] if self.attribute("noop_with_empty_axes") else list(range(rank))
        return sorted({int(axis) % rank for axis in axes})

    def known(self, value: ir.Value | None) -> Array:
        """The contents of a constant."""
        array = constant(value)
        if array is None:
            raise NotHereError
        return array

    def seed(self) -> ir.Value:
        """The input that has new random numbers at each call."""
        if not any(value.name == SEED for value in self._root.inputs):
            self._root.inputs.append(ir.val(SEED, ir.DataType.INT64, SEED_SHAPE))
        return next(value for value in self._root.inputs if value.name == SEED)

    def is_weight(self, value: ir.Value) -> bool:
        return value.name in self._info.graph.weights or constant(value) is not None

    def seen_shapes(self, value: ir.Value) -> list[Shape]:
        """The value's shape on each sample."""
        return self._info.rewriting.shapes.of(value.name)

    def largest_shapes(self, value: ir.Value) -> list[Shape]:
        """The value's shape at each profile's largest inputs."""
        return self._info.rewriting.largest.of(value.name) or self.seen_shapes(value)

    def source(self, value: ir.Value) -> Source:
        found = self._info.sources.get(value.name)
        return Source.DATA if found is None else found.value

    def is_sized_by_data(self, value: ir.Value) -> bool:
        found = self._info.sources.get(value.name)
        return found is not None and found.shape > Source.INPUT_SHAPES

    def may_vary_in_size(self, value: ir.Value) -> bool:
        has_dynamic_axes = bool(self._info.graph.engine_spec.profiles[0])
        return static_shape(value) is None and (has_dynamic_axes or self.is_sized_by_data(value))

    def once(self, key: object, question: Callable[[RewriteContext, ir.Graph], _Answer]) -> _Answer:
        """Asks about the whole graph. The first answer under this key stands for the rest of the pass."""
        if key not in self._info.answers:
            self._info.answers[key] = question(self, self._root)
        answer: _Answer = self._info.answers[key]
        return answer

    def holds_for_any_node(self, test: Callable[[RewriteContext, ir.Node], bool]) -> bool:
        return self.once(test, lambda ctx, graph: any(test(ctx, node) for node in graph.all_nodes()))

    def is_faster(self, rewrite: Rewrite, untimed: bool) -> bool:
        """Whether this rewrite makes the node faster, as timed on the layer alone. `untimed` stands in for a timing."""
        timed = self._info.rewriting.is_faster(rewrite, self._node)
        return untimed if timed is None else timed

    def racing_operands(self) -> list[int]:
        return self._info.races.get(self._node.outputs[0].name, [])

    def bounded(self, items: ir.Value, expected: int) -> ir.Value:
        """Items that will be compared pairwise. A call with more than `max_items` of them fails."""
        limit = self.limits.max_items or max(PAIRWISE_ITEMS, min(2 * expected, 2 * PAIRWISE_ITEMS))
        message = f"has more than max_items={limit} items to compare pairwise. Filter them first, or raise max_items"
        self.check(self.Less(self.size(items, 0), limit + 1), "bound", message)
        return self.cut(items, 0, 0, limit)

    def seen_value(self, value: ir.Value) -> Array:
        """The value on the example."""
        found = self._info.rewriting.shapes.value_on_example(str(value.name))
        if found is None:
            raise NotHereError
        return found

    def rank(self, value: ir.Value) -> int:
        if value.shape is not None:
            return len(value.shape)
        if not (seen := self.seen_shapes(value)):
            raise NotHereError
        return len(seen[0])

    def static_size(self, value: ir.Value, axis: int) -> int | None:
        size = None if value.shape is None else value.shape[axis]
        return size if isinstance(size, int) else None

    def fixed_size(self, value: ir.Value, axis: int) -> int:
        """A size that the rewrite needs as a number. Where only the samples tell it, each call checks it."""
        if (size := self.static_size(value, axis)) is not None:
            return size
        seen = {shape[axis] for shape in self.seen_shapes(value)}
        if len(seen) != 1:
            raise NotHereError
        (size,) = seen
        self.check(
            self.Equal(self.size(value, axis), size), "branch", f"was converted for a size of {size} on axis {axis}"
        )
        return size

    def check(self, holds: ir.Value, kind: str, message: str) -> None:
        """Makes each call fail unless `holds`, one truth value, is true. `message` continues the node's description."""
        if not self.can_check:
            raise NotHereError
        location = Origin.parse(self._node.doc_string).location
        subject = (
            f"{self._node.op_type} at {location}" if location else f"{self._node.op_type} node {self._node.name!r}"
        )
        flag = self.Reshape(holds, [1])
        flag.shape = ir.Shape([1])
        self.checks.append((Guard(flag.name, kind, f"{subject} {message}."), flag))
