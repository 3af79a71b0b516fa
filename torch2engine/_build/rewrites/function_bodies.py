"""Operators that the ONNX standard defines by other operators, in the forms that TensorRT has no layer for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from ..._core.graph.ops import FLOAT
from .form import NotHereError, Replacement, RewriteContext, rewrite

_FUSED_WIDTHS = range(16, 257)  # Of a head, for TensorRT's attention kernels.


def _is_unusual_attention(node: ir.Node, ctx: RewriteContext) -> bool:
    if len(node.outputs) > 1 or ctx.attribute("softcap") or ctx.attribute("softmax_precision"):
        return True
    if ctx.attribute("is_causal") and ctx.operand(3) is not None:
        return True
    key_width, value_width = (ctx.static_size(ctx.operand(index), -1) for index in (1, 2))
    if key_width is None or value_width is None:
        return False
    heads = ctx.attribute("kv_num_heads", 1) if ctx.rank(ctx.operand(1)) == 3 else 1
    return key_width != value_width or key_width // heads not in _FUSED_WIDTHS


_LACKED: dict[str, Callable[[ir.Node, RewriteContext], bool]] = {
    "Attention": _is_unusual_attention,
    "LayerNormalization": lambda node, _: len(node.outputs) > 1,
    **dict.fromkeys(("CausalConvWithState", "CenterCropPad", "LinearAttention"), lambda *_: True),
}


def _body_of(node: ir.Node, opset: int) -> ir.Function:
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    if not versions or any(value is not None and value.type is None for value in node.inputs):
        raise NotHereError
    types = [(onnx.TypeProto() if each is None else ir.to_proto(each).type).SerializeToString() for each in node.inputs]
    data = schema.get_context_dependent_function_with_opset_version(
        max(versions), ir.to_proto(node).SerializeToString(), types
    )
    if not data:
        raise NotHereError
    body = onnx.FunctionProto.FromString(data)
    body.attribute_proto.extend(each.default_value for each in schema.attributes.values() if each.default_value.name)
    body.output[:] = [name for name, value in zip(body.output, node.outputs, strict=False) if value.name]
    return ir.serde.deserialize_function(body)


@rewrite(*_LACKED, name="function_body")
def function_body(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Inlines the standard's own definition of the node."""
    return _inlined(node, ctx) if not node.domain and _LACKED[node.op_type](node, ctx) else None


@rewrite("Attention", name="attention_in_float32")
def attention_in_float32(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT's attention kernels take only 16-bit types."""
    return _inlined(node, ctx) if not node.domain and ctx.operand(0).dtype == FLOAT else None


def _inlined(node: ir.Node, ctx: RewriteContext) -> Replacement:
    body = _body_of(node, ctx.opset)
    settings = {**body.attributes, **node.attributes}
    given = dict(zip(body.inputs, map(ctx.operand, range(len(body.inputs))), strict=True))
    for inner in body.all_nodes():
        for index, value in enumerate(inner.inputs):
            if value in given:
                inner.replace_input_with(index, given[value])
        for name, reference in [(name, each) for name, each in inner.attributes.items() if each.is_ref()]:
            del inner.attributes[name]
            if (setting := settings.get(str(reference.ref_attr_name))) is not None and setting.value is not None:
                inner.attributes[name] = ir.Attr(name, setting.type, setting.value)
        inner.name, inner.doc_string = ctx.value(None).name, node.doc_string
        for value in (each for each in inner.outputs if each.name):
            value.name = ctx.value(None).name
    for value in (value for graph in body.subgraphs() for value in graph.inputs):
        value.name = ctx.value(None).name
    results, nodes = list(body.outputs), list(body)
    body.outputs.clear()
    body.remove(nodes)
    ctx.nodes += nodes
    return [results.pop(0) if old.name else None for old in node.outputs]
