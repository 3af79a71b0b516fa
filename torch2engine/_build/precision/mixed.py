"""Versions of a graph in reduced precision, with more or less of it kept in float32."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from ..._core.arrays import Calls
from ..._core.graph.analysis import typed
from ..._core.graph.element_types import REDUCED_TO, mentions, retyped
from ..._core.graph.graph import Graph
from ..._core.graph.normalize import at_opset
from ..._core.graph.origin import Origin
from ..._core.graph.ranges import Magnitude
from ...errors import BuildError, ExportError
from ..rewrites.form import Rewriting
from .casting import cast_down
from .choice import Choice, Chooser, layers_before_roundings
from .flops import compute_layers, count_flops, layer_name
from .measuring import measure_ranges
from .operators import SEEN_MAXIMUM
from .placement import Placement, place_pairs
from .quantizing import LARGEST, Calibration, calibrate, quantize_nodes, too_small_for_float16

TYPES = {
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
    "int8": ir.DataType.INT8,
    "fp8": ir.DataType.FLOAT8E4M3FN,
    "int8+fp16": ir.DataType.INT8,
    "fp8+fp16": ir.DataType.FLOAT8E4M3FN,
}
_OWN_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
# Convolutions take bfloat16 from opset 22 on, and Q/DQ nodes float16 from 19.
_LEAST_OPSETS = {"fp16": 11, "bf16": 22, "int8": 13, "fp8": 19, "int8+fp16": 19, "fp8+fp16": 19}
_CHEAP = 0.1  # Layers before a rounding stay in float32 from the start if they have at most this share of the FLOPs.
_PLAIN = {"Conv", "Gemm", "MatMul"}
_UNBUILT = "the build failed without it"


@dataclass(frozen=True)
class Reduced:
    """A graph with its precision set. `share` is that of the FLOPs, and `kept` lists layers in float32 with the reason.

    TF32 is no more exact than float16, so layers that are kept for their accuracy must not use it.
    """

    graph: Graph
    share: float | None = None
    kept: Sequence[Mapping[str, str]] = ()
    allows_tf32: bool = True
    layers: frozenset[str] = frozenset()  # Those that were reduced.
    notes: Sequence[str] = ()


def in_float32(graph: Graph, precision: str | None) -> Graph:
    """A model in one 16-bit type gets to another precision by way of float32. Executors convert at the edges."""
    for dtype in _OWN_TYPES.values():
        if precision is not None and _OWN_TYPES.get(precision) != dtype and mentions(graph, dtype):
            graph = retyped(graph, dtype, "float32")
    return graph


def own_precision(graph: Graph) -> str | None:
    """The 16-bit type that all its layers are in, as after `model.half()`, by its name for `precision=`."""
    for name in (name for name, dtype in _OWN_TYPES.items() if mentions(graph, dtype)):
        if {node.outputs[0].dtype for node in compute_layers(typed(graph))} == {TYPES[name]}:
            return name
    return None


class MixedPrecision:
    """Makes versions of the float32 `graph` with more or fewer of its layers in a reduced precision.

    A layer is a matmul or a convolution, by the name of its result. Without `find_ranges`, ONNX Runtime measures them.
    """

    def __init__(
        self,
        graph: Graph,
        precision: str,
        calls: Calls,
        rewriting: Rewriting,
        find_ranges: Callable[[Graph], Mapping[str, Magnitude]] | None,
    ) -> None:
        self.dtype, self._calls, self._shapes = TYPES[precision], calls, rewriting.shapes
        self._find_ranges = find_ranges or functools.partial(measure_ranges, calls=calls)
        self.quantizes = self.dtype in LARGEST
        self._half = None if "+" not in precision and self.quantizes else TYPES[precision.rpartition("+")[2]]
        self._comes_quantized = self.quantizes and "DequantizeLinear" in graph.operators
        least = _LEAST_OPSETS[precision]
        if graph.opset < least and not rewriting.keep_opset:
            with contextlib.suppress(ExportError):
                graph = at_opset(graph, least)
        if graph.opset < least and (precision != "bf16" or graph.opset < 13):
            raise BuildError(
                f"precision={precision!r} needs opset {least}, but the graph is at {graph.opset}. Leave opset out."
            )
        self.graph = graph

    @cached_property
    def _model(self) -> ir.Model:
        return typed(self.graph)

    @cached_property
    def flops(self) -> dict[str, int]:
        return count_flops(self._model, self.graph, self._shapes)

    @cached_property
    def _ranges(self) -> Mapping[str, Magnitude]:
        return self._find_ranges(self.graph)

    @cached_property
    def _calibrations(self) -> dict[str, Calibration]:
        return calibrate(self.graph, self._calls, self.dtype, self._half is not None)

    @cached_property
    def _before_roundings(self) -> dict[str, str]:
        names = layers_before_roundings(self._model)
        cheap = sum(self.flops.get(name, 0) for name in names) <= _CHEAP * sum(self.flops.values()) if names else False
        return dict.fromkeys(names if cheap else (), "its result is rounded to whole numbers")

    def default(self) -> Reduced:
        """A graph that comes quantized, or in the 16-bit type itself, passes through."""
        if self._comes_quantized and self._half is None:
            return Reduced(self.graph)
        layers = compute_layers(self._model)
        if layers and all(node.inputs[0] and node.inputs[0].dtype == self.dtype for node in layers):
            return Reduced(self.graph, 1.0)
        return self.keeping({}, compute_ops_only=False)

    def plainest(self) -> Reduced:
        """Only the layers that every TensorRT builds in this type: matmuls, and in 16 bits convolutions too."""
        layers = {layer_name(node): node.op_type for node in compute_layers(self._model)}
        others = {name: _UNBUILT for name, kind in layers.items() if kind not in _PLAIN}
        return self.keeping(others, unquantized=[name for name, kind in layers.items() if kind == "Conv"])

    def nothing(self, reason: str) -> Reduced:
        return Reduced(self.graph, 0.0, _listed(dict.fromkeys(compute_layers(self._model), reason)))

    def keeping(
        self, in_float32: Mapping[str, str], compute_ops_only: bool = True, unquantized: Collection[str] = ()
    ) -> Reduced:
        """`in_float32` has the layers that must stay so, each with the reason. `unquantized` ones may be in 16 bits."""
        graph, model = self.graph, typed(self.graph)
        kept = {**in_float32, **self._before_roundings}
        names = {node: layer_name(node) for node in compute_layers(model)}  # Casting renames the graph's outputs.
        placement = Placement({}, [])
        if quantizes := self.quantizes and not self._comes_quantized:
            placement = place_pairs(model, graph, self.dtype, self._half is not None, {*kept, *unquantized})
        left = {node: name for node, name in names.items() if node not in placement.layers}
        why = {n: kept.get(name, _UNBUILT if name in unquantized else "no quantized form") for n, name in left.items()}
        choice = self._in_16_bits(model, placement, kept, compute_ops_only) if self._half else Choice(reasons=why)
        if placement.layers:
            quantize_nodes(model, placement, self._calibrations, self.dtype)
        halved = {node for node in left if self._half and any(value.dtype == self._half for value in node.outputs)}
        counted = placement.layers if self.quantizes else halved
        share = sum(self.flops[names[node]] for node in counted) / max(sum(self.flops.values()), 1)
        changes = ((self.dtype, len(placement.layers)), (self._half, len(choice.reduced)))
        if entries := {REDUCED_TO + dtype.numpy().name: count for dtype, count in changes if dtype and count}:
            graph = graph.edited(model, rewrites={**graph.rewrites, **entries})
        causes = Counter((node.op_type, why[node]) for node in left if node in halved and quantizes)
        return Reduced(
            graph,
            None if self._comes_quantized else share,
            _listed({node: reason for node, reason in choice.reasons.items() if node not in placement.layers}),
            allows_tf32=not kept or bool(placement.layers),
            layers=frozenset(names[node] for node in (*placement.layers, *halved)),
            notes=[f"In float16, and not quantized: {n} {kind} ({cause})." for (kind, cause), n in causes.items()],
        )

    def _in_16_bits(
        self, model: ir.Model, placement: Placement, kept: Mapping[str, str], compute_ops_only: bool
    ) -> Choice:
        """Casts nodes down, before any is quantized. A quantized layer that stays out gets its pairs in float32."""
        assert self._half is not None
        if placement.layers:
            small = too_small_for_float16(placement, self._calibrations, self._ranges, self.dtype)
            kept = {**kept, **dict.fromkeys(map(layer_name, small), "its scales are too small for float16")}
        choice = Chooser(model, self.graph, self._ranges, self._half).choose(kept, compute_ops_only)
        for node in (each.node for each in placement.operands if each.node.op_type == "GlobalAveragePool"):
            if node.inputs[0] and node.inputs[0].producer() in choice.reduced:  # A cast would split it from its pair.
                choice.reduced.add(node)
                choice.reasons.pop(node, None)
        for node in choice.reduced:
            seen = self._ranges.get(str(node.outputs[0].name))
            node.metadata_props[SEEN_MAXIMUM] = str(float(seen.high if seen else 0))
        cast_down(model, choice.reduced, self._half)
        return choice


def _listed(reasons: Mapping[ir.Node, str]) -> list[dict[str, str]]:
    return [
        {"submodule": Origin.parse(node.doc_string).submodule, "operator": node.op_type, "reason": reason}
        for node, reason in reasons.items()
    ]
