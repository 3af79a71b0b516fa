"""This library's own operators for torch.export, each with its ONNX form, and better forms for some of torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18

from ..._core.graph.ops import END

op: Any = opset18  # Its annotations describe ONNX types, which the exporter's values do not have.
_LIBRARY = torch.library.Library("torch2engine", "FRAGMENT")
TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.aten.sym_numel.default: lambda x: op.Size(x)}


def as_value(size: Any) -> Any:
    """A size comes to an ONNX form as a value of the graph, or as a plain number."""
    return op.Constant(value_int=size) if isinstance(size, int) else size


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], onnx: Callable[..., Any]) -> Any:
    """`real` computes the result, `fake` only its shape, and `onnx` writes it with onnxscript's operators."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torch2engine::{name}", fake, lib=_LIBRARY)
    operator = getattr(torch.ops.torch2engine, name).default
    TRANSLATIONS[operator] = onnx
    return operator


def _diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """Gathers it. The exporter multiplies by a mask and sums, so an infinity anywhere in a matrix gives NaN."""
    rank = len(x.shape)
    axes = [dim1 % rank, dim2 % rank]
    matrices = op.Transpose(x, perm=[axis for axis in range(rank) if axis not in axes] + axes)
    block = op.Slice(matrices, [max(-offset, 0), max(offset, 0)], [END, END], [-2, -1])
    height, width = op.Shape(block, start=-2, end=-1), op.Shape(block, start=-1)
    flat = op.Reshape(block, op.Concat(op.Shape(block, end=-2), op.Mul(height, width), axis=0), allowzero=1)
    places = op.Range(as_value(0), op.Squeeze(op.Min(height, width)), as_value(1))
    return op.Gather(flat, op.Mul(places, op.Add(width, as_value(1))), axis=-1)


def _nearest_exact(x: Any, output_size: Any, scale_factors: Any) -> Any:
    """As Resize, which a rewrite makes exact. The exporter would compute the pixels with a division in the graph."""
    options = {"mode": "nearest", "nearest_mode": "round_prefer_ceil"}
    if output_size is None:
        return op.Resize(x, None, op.Constant(value_floats=[1.0, 1.0, *scale_factors]), **options)
    sizes = (op.Reshape(as_value(size), op.Constant(value_ints=[1])) for size in output_size)
    return op.Resize(x, None, None, op.Concat(op.Shape(x, end=2), *sizes, axis=0), **options)


TRANSLATIONS.update(dict.fromkeys((torch.ops.aten.diagonal.default, torch.ops.aten.diagonal_copy.default), _diagonal))
TRANSLATIONS.update({getattr(torch.ops.aten, f"_upsample_nearest_exact{n}d").vec: _nearest_exact for n in (1, 2, 3)})
