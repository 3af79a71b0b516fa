"""This library's own operators for torch.export, each with its ONNX form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18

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
