"""A graph in reduced precision, and then with ever more of it left in float32."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Calls
from ..._core.graph.analysis import typed
from ..._core.graph.element_types import REDUCED_TO, mentions, retyped
from ..._core.graph.graph import Graph
from ..._core.graph.normalize import at_opset
from ..._core.graph.origin import Origin
from ...errors import BuildError, EnvironmentProblem, ExportError, InputError
from .casting import cast_down
from .choice import Chooser, products_before_roundings
from .flops import count_flops, layer_name
from .operators import COMPUTE_OPS
from .quantizing import LARGEST, calibrate, quantize_nodes
from .ranges import measure_ranges

TYPES = {
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
    "int8": ir.DataType.INT8,
    "fp8": ir.DataType.FLOAT8E4M3FN,
}
_OWN_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
_LEAST_OPSETS = {"fp16": 11, "bf16": 22, "int8": 13, "fp8": 19}  # Convolutions take bfloat16 from 22 on.
_CHEAP = 0.1  # Products before a rounding stay in float32 from the start if they are at most this share of the work.
_GROUPS = 12
_PLAIN = {"Conv", "Gemm", "MatMul"}


@dataclass(frozen=True)
class Reduced:
    """`share` is that of the products' FLOPs. `kept` has the layers in float32 that have a reason to be.

    TF32 is no more exact than float16, so products that are kept for their accuracy must not use it.
    """

    graph: Graph
    share: float | None = None
    kept: Sequence[Mapping[str, str]] = ()
    allows_tf32: bool = True


def in_float32(graph: Graph, precision: str | None) -> Graph:
    """A model in one 16-bit type gets to another precision by way of float32. Executors convert at the edges."""
    for dtype in _OWN_TYPES.values():
        if precision is not None and _OWN_TYPES.get(precision) != dtype and mentions(graph, dtype):
            graph = retyped(graph, dtype, "float32")
    return graph


class MixedPrecision:
    """`graph` is the float32 graph that all forms start from."""

    def __init__(self, graph: Graph, precision: str, calls: Calls, keep_opset: bool) -> None:
        self._dtype, self._calls = TYPES[precision], calls
        self.quantizes = self._dtype in LARGEST
        least = _LEAST_OPSETS[precision]
        if graph.opset < least and not keep_opset:
            with contextlib.suppress(ExportError):
                graph = at_opset(graph, least)
        if graph.opset < least and (precision != "bf16" or graph.opset < 13):
            raise BuildError(f"precision={precision!r} needs opset {least}, but the graph is at {graph.opset}.")
        self.graph = graph

    @property
    def _is_narrow(self) -> bool:
        products = [node for node in typed(self.graph).graph.all_nodes() if node.op_type in COMPUTE_OPS]
        return bool(products) and all(node.inputs[0] and node.inputs[0].dtype == self._dtype for node in products)

    @cached_property
    def work(self) -> dict[str, int]:
        return count_flops(self.graph, self._calls[0])

    @cached_property
    def _ranges(self) -> dict[str, float]:
        try:
            return (
                calibrate(self.graph, self._calls, self._dtype)
                if self.quantizes
                else measure_ranges(self.graph, self._calls)
            )
        except (EnvironmentProblem, InputError) as error:
            raise BuildError(f"Reduced precision needs the ranges of values, from ONNX Runtime. {error}") from error

    @cached_property
    def _before_roundings(self) -> dict[str, str]:
        names = products_before_roundings(typed(self.graph))
        cheap = sum(self.work.get(name, 0) for name in names) <= _CHEAP * sum(self.work.values()) if names else False
        return dict.fromkeys(names if cheap else (), "its result is rounded to whole numbers")

    def first(self) -> Reduced:
        """A graph that comes quantized, or in the 16-bit type itself, passes through."""
        if "DequantizeLinear" in self.graph.operators if self.quantizes else self._is_narrow:
            return Reduced(self.graph)
        return self._form({})

    def plainest(self) -> Reduced:
        """Only convolutions and matrix products, which every TensorRT takes in 16 bits."""
        nodes = [node for node in typed(self.graph).graph.all_nodes() if node.op_type in COMPUTE_OPS - _PLAIN]
        return self._form(dict.fromkeys(map(layer_name, nodes), "TensorRT refused it"), products_only=True)

    def wider(self, error_of: Callable[[Graph], float]) -> Iterator[Reduced]:
        """Products go back to float32 in groups: first those that alone cause the most error for their work."""
        if not self.quantizes:
            yield self._form({}, products_only=True)
        names, total = list(self.work), max(sum(self.work.values()), 1)
        groups = [group.tolist() for group in np.array_split(names, max(1, min(len(names), _GROUPS)))]

        def harm(group: list[str]) -> float:
            error = error_of(self._widening(name for name in names if name not in group).graph)
            return error * error / max(sum(self.work[name] for name in group) / total, 0.01)

        groups.sort(key=harm, reverse=True)
        for count in (count for count in (1, 2, 3, 4, 6, 8, 10) if count < len(groups)):
            yield self._widening(name for group in groups[:count] for name in group)
        yield self._widening(names)

    def _widening(self, names: Iterable[str]) -> Reduced:
        return self._form(dict.fromkeys(names, "verification failed without it"), products_only=True)

    def _form(self, widened: Mapping[str, str], products_only: bool = False) -> Reduced:
        graph, model = self.graph, typed(self.graph)
        kept = {**widened, **self._before_roundings}
        products = [node for node in model.graph.all_nodes() if node.op_type in COMPUTE_OPS and len(node.inputs) > 1]
        work = {node: self.work[layer_name(node)] for node in products}
        if self.quantizes:
            narrow = quantize_nodes(model, graph, self._ranges, self._dtype, kept)
            reasons = {n: kept.get(layer_name(n), "no quantized form") for n in products if n not in narrow}
            done = narrow
        else:
            choice = Chooser(model, graph, self._ranges, self._dtype).choose(kept, products_only)
            narrow, reasons = choice.narrow, choice.reasons
            cast_down(model, narrow, self._dtype)
            done = {node for node in products if any(value.dtype == self._dtype for value in node.outputs)}
        listed = [
            {"submodule": Origin.parse(node.doc_string).submodule, "operator": node.op_type, "reason": reason}
            for node, reason in reasons.items()
        ]
        share = sum(work[node] for node in done) / max(sum(work.values()), 1)
        if narrow:
            graph = replace(
                graph.edited(model), rewrites={**graph.rewrites, REDUCED_TO + self._dtype.numpy().name: len(narrow)}
            )
        return Reduced(graph, share, listed, allows_tf32=not kept or (self.quantizes and bool(narrow)))
