"""Versions of a graph in reduced precision, with more or less of it kept in float32."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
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
from .choice import Chooser, layers_before_roundings
from .flops import compute_layers, count_flops, layer_name
from .measuring import measure_ranges
from .operators import SEEN_MAXIMUM
from .quantizing import LARGEST, Calibration, calibrate, quantize_nodes

TYPES = {
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
    "int8": ir.DataType.INT8,
    "fp8": ir.DataType.FLOAT8E4M3FN,
}
_OWN_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
_LEAST_OPSETS = {"fp16": 11, "bf16": 22, "int8": 13, "fp8": 19}  # Convolutions take bfloat16 from 22 on.
_CHEAP = 0.1  # Layers before a rounding stay in float32 from the start if they have at most this share of the FLOPs.
_PLAIN = {"Conv", "Gemm", "MatMul"}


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


def in_float32(graph: Graph, precision: str | None) -> Graph:
    """A model in one 16-bit type gets to another precision by way of float32. Executors convert at the edges."""
    for dtype in _OWN_TYPES.values():
        if precision is not None and _OWN_TYPES.get(precision) != dtype and mentions(graph, dtype):
            graph = retyped(graph, dtype, "float32")
    return graph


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
        least = _LEAST_OPSETS[precision]
        if graph.opset < least and not rewriting.keep_opset:
            with contextlib.suppress(ExportError):
                graph = at_opset(graph, least)
        if graph.opset < least and (precision != "bf16" or graph.opset < 13):
            raise BuildError(f"precision={precision!r} needs opset {least}, but the graph is at {graph.opset}.")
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
        return calibrate(self.graph, self._calls, self.dtype)

    @cached_property
    def _before_roundings(self) -> dict[str, str]:
        names = layers_before_roundings(self._model)
        cheap = sum(self.flops.get(name, 0) for name in names) <= _CHEAP * sum(self.flops.values()) if names else False
        return dict.fromkeys(names if cheap else (), "its result is rounded to whole numbers")

    def default(self) -> Reduced:
        """A graph that comes quantized, or in the 16-bit type itself, passes through."""
        if self.quantizes and "DequantizeLinear" in self.graph.operators:
            return Reduced(self.graph)
        layers = compute_layers(self._model)
        if layers and all(node.inputs[0] and node.inputs[0].dtype == self.dtype for node in layers):
            return Reduced(self.graph, 1.0)
        return self.keeping({}, compute_ops_only=False)

    def plainest(self) -> Reduced:
        """Only the layers that every TensorRT builds in this type: matmuls, and in 16 bits convolutions too."""
        plain = _PLAIN - {"Conv"} if self.quantizes else _PLAIN
        others = [layer_name(node) for node in compute_layers(self._model) if node.op_type not in plain]
        return self.keeping(dict.fromkeys(others, "the build failed without it"))

    def nothing(self, reason: str) -> Reduced:
        return Reduced(self.graph, 0.0, _listed(dict.fromkeys(compute_layers(self._model), reason)))

    def keeping(self, in_float32: Mapping[str, str], compute_ops_only: bool = True) -> Reduced:
        """`in_float32` has the layers that must stay so, each with the reason."""
        graph, model = self.graph, typed(self.graph)
        kept = {**in_float32, **self._before_roundings}
        names = {node: layer_name(node) for node in compute_layers(model)}  # Casting renames the graph's outputs.
        flops = {node: self.flops[name] for node, name in names.items()}
        if self.quantizes:
            done = changed = quantize_nodes(model, graph, self._calibrations, self.dtype, kept)
            reasons = {node: kept.get(layer_name(node), "no quantized form") for node in flops if node not in done}
        else:
            choice = Chooser(model, graph, self._ranges, self.dtype).choose(kept, compute_ops_only)
            changed, reasons = choice.reduced, choice.reasons
            for node in changed:
                seen = self._ranges.get(str(node.outputs[0].name))
                node.metadata_props[SEEN_MAXIMUM] = str(float(seen.high if seen else 0))
            cast_down(model, changed, self.dtype)
            done = {node for node in flops if any(value.dtype == self.dtype for value in node.outputs)}
        share = sum(flops[node] for node in done) / max(sum(flops.values()), 1)
        if changed:
            graph = graph.edited(model, rewrites={**graph.rewrites, REDUCED_TO + self.dtype.numpy().name: len(changed)})
        allows_tf32 = not kept or (self.quantizes and bool(changed))
        return Reduced(graph, share, _listed(reasons), allows_tf32, frozenset(names[node] for node in done))


def _listed(reasons: Mapping[ir.Node, str]) -> list[dict[str, str]]:
    return [
        {"submodule": Origin.parse(node.doc_string).submodule, "operator": node.op_type, "reason": reason}
        for node, reason in reasons.items()
    ]
