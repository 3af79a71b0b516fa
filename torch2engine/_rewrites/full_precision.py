"""Products in nearly all of float32's precision, on a TensorRT that cannot be told to leave TF32."""

from __future__ import annotations

import onnx_ir as ir

from .._graph.ops import FLOAT, SETTLED
from .form import Replacement, Site, rewrite


@rewrite("Conv", "ConvTranspose", "Gemm", "MatMul")
def split_products(node: ir.Node, site: Site) -> Replacement:
    """TF32 keeps 11 bits of each factor. A factor's first 8 bits pass unharmed, so three products keep about 19."""
    left, right, *rest = node.inputs
    if left is None or right is None or left.dtype != FLOAT or SETTLED in node.metadata_props:
        return None
    coarse_left, coarse_right = (site.cast(site.cast(value, ir.DataType.BFLOAT16), FLOAT) for value in (left, right))
    terms = []
    for factors in (
        (coarse_left, coarse_right, *rest),
        (site.Sub(left, coarse_left), right),
        (coarse_left, site.Sub(right, coarse_right)),
    ):
        terms.append(site.add(node.op_type, *factors, **node.attributes))
        site.nodes[-1].metadata_props[SETTLED] = "yes"
    return site.Add(terms[0], site.Add(terms[1], terms[2]))
