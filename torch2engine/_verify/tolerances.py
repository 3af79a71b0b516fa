"""The default tolerances, from the types that a graph computes in."""

from __future__ import annotations

import onnx_ir as ir

from .._core.graph.analysis import Source, dependences, typed
from .._core.graph.element_types import precision_of, reduced_type
from .._core.graph.graph import Graph, bodies
from .._core.graph.operators import QUANTIZED_IN_FLOAT
from .graph_ties import bits_behind

_IN_FLOAT = {QUANTIZED_IN_FLOAT, "expanded_DynamicQuantizeLSTM"}
_QUANTIZING = {"QuantizeLinear", "DequantizeLinear"}
_COARSE = {"quantized": 1.5e-1, "bfloat16": 5e-2, "float16": 1e-2}
_HALVES = {"bfloat16": ir.DataType.BFLOAT16, "float16": ir.DataType.FLOAT16}


def tolerance_of(dtype: str, tf32: bool = False) -> float:
    return _COARSE.get(dtype, 5e-3 if tf32 else 1e-3)


def default_tolerance(graph: Graph, tf32: bool) -> float:
    """That of the coarsest type anywhere in the graph."""
    if graph.operators & _QUANTIZING or _IN_FLOAT & graph.rewrites.keys():
        return tolerance_of("quantized")
    types = {precision_of(graph), *(spec.dtype for spec in graph.engine_spec.outputs)}
    return max(tolerance_of(dtype, tf32) for dtype in types)


def output_tolerances(graph: Graph, tf32: bool, exported: Graph | None = None) -> tuple[float, ...]:
    """For each output, that of the coarsest type among the nodes that compute it.

    Those of the `exported` graph count too, as the original still rounds to a type that a later step has taken out.
    """
    outputs, loosest = graph.engine_spec.outputs, default_tolerance(graph, tf32)
    if len(outputs) == 1 or _IN_FLOAT & graph.rewrites.keys() or loosest == tolerance_of("float32", tf32):
        return (loosest,) * len(outputs)
    found = [_coarse_types(each) for each in (graph, exported) if each is not None]
    types = ([spec.dtype, *(kind for each in found for kind in each.get(spec.name, _COARSE))] for spec in outputs)
    return tuple(min(loosest, max(tolerance_of(kind, tf32) for kind in kinds)) for kinds in types)


def _coarse_types(graph: Graph) -> dict[str | None, list[str]]:
    """For each output by name. A value that only lends its shape does not count."""
    # `split_products` casts to bfloat16 to be more exact, not less.
    is_split = "split_products" in graph.rewrites and reduced_type(graph) != "bfloat16"

    def bits_of(node: ir.Node) -> int:
        nodes = [node, *(inner for body in bodies(node) for inner in body.all_nodes())]
        types = {value.dtype for each in nodes for value in (*each.inputs, *each.outputs) if value is not None}
        used = {name for name, dtype in _HALVES.items() if dtype in types and not (is_split and name == "bfloat16")}
        used.update("quantized" for each in nodes if each.op_type in _QUANTIZING)
        return sum(1 << place for place, name in enumerate(_COARSE) if name in used)

    model = typed(graph)
    sizes = {v for v, source in dependences(model.graph, graph.weights).items() if source.value == Source.INPUT_SHAPES}
    behind = bits_behind(model, bits_of, unaffected={v for v in sizes if v.dtype is None or v.dtype.is_integer()})
    return {name: [kind for place, kind in enumerate(_COARSE) if bits >> place & 1] for name, bits in behind.items()}
