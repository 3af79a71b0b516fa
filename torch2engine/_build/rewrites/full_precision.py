"""Nearly all of float32's precision, on a TensorRT that cannot be told to leave TF32."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.ops import FLOAT, SETTLED
from .form import Replacement, Site, rewrite


def _interleaved(site: Site, whole: ir.Value, parts: list[ir.Value], axis: int) -> ir.Value:
    """Along the axis, each element gives way to its three parts. So the groups of a convolution stay together."""
    stacked = site.Concat(*(site.Unsqueeze(part, axes=[axis + 1]) for part in parts), axis=axis + 1)
    sizes = [site.static_size(whole, each) or site.size(whole, each) for each in range(site.rank(whole))]
    tripled = sizes[axis] * 3 if isinstance(sizes[axis], int) else site.Mul(sizes[axis], 3)
    return site.reshape(stacked, *sizes[:axis], tripled, *sizes[axis + 1 :])


@rewrite("Conv", "ConvTranspose", "Gemm", "MatMul")
def split_products(node: ir.Node, site: Site) -> Replacement:
    """TF32 keeps 11 bits of each factor. A factor's first 8 bits pass unharmed, so three products keep about 19."""
    left, right, *rest = node.inputs
    if left is None or right is None or left.dtype != FLOAT or SETTLED in node.metadata_props:
        return None
    axes = {
        "Conv": (1, 1),
        "ConvTranspose": (1, 0),
        "Gemm": (1 - site.attribute("transA", 0), site.attribute("transB", 0)),
        "MatMul": (-1, max(site.rank(right) - 2, 0)),
    }[node.op_type]
    a, b = (site.cast(site.cast(value, ir.DataType.BFLOAT16), FLOAT) for value in (left, right))
    sides = [a, site.Sub(left, a), a], [b, right, site.Sub(right, b)]
    if node.op_type.startswith("Conv") and site.attribute("group", 1) > 1:
        factors = [_interleaved(site, *each) for each in zip((left, right), sides, axes, strict=True)]
    else:
        factors = [site.Concat(*parts, axis=axis) for parts, axis in zip(sides, axes, strict=True)]
    result = getattr(site, node.op_type)(*factors, *rest, **node.attributes)
    site.nodes[-1].metadata_props[SETTLED] = "yes"
    return result
