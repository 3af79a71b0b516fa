"""Elementwise arithmetic."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import producer
from .form import Replacement, Site, rewrite


@rewrite("Add")
def add_of_filled_tensor(node: ir.Node, site: Site) -> Replacement:
    """After a 1-D convolution, TensorRT takes `x + full_like(x, c)` for a bias of the wrong rank, and fails."""
    for data, other in (node.inputs, node.inputs[::-1]):
        filled = producer(other, "ConstantOfShape")
        shape = filled and producer(filled.inputs[0], "Shape")
        if filled and shape and shape.inputs[0] is data and not shape.attributes:
            fill = filled.attributes["value"].as_tensor().numpy().item() if "value" in filled.attributes else 0
            return site.Add(data, fill) if fill else data
    return None


@rewrite("EyeLike")
def identity_matrix(node: ir.Node, site: Site) -> Replacement:
    """TensorRT takes only a fixed size. The diagonal is where the row's number equals the column's."""
    like = site.operand(0)
    rows, columns = (site.count(site.size(like, axis)) for axis in (0, 1))
    on_diagonal = site.Equal(site.Unsqueeze(site.Add(rows, site.attribute("k", 0)), axes=[1]), columns)
    return site.cast(on_diagonal, ir.DataType(site.attribute("dtype", like.dtype)))
