"""An engine's weights from a model's own, by the graph that folded them, on the device where they are needed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from .._core.graph.element_types import type_name
from .._core.graph.graph import Graph
from .._runtime.pytorch.memory import TORCH_DTYPES, from_numpy, to_numpy
from ..errors import InputError


def _reshape(data: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return data.reshape([size or (0 if allowzero else data.shape[axis]) for axis, size in enumerate(shape.tolist())])


def _pad(data: Tensor, pads: Tensor) -> Tensor:
    return F.pad(data, torch.as_tensor(pads).reshape(2, -1).T.flip(0).flatten().tolist())


# What most derivations are made of. Any other node, or other form of these, is computed on the host.
_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Sqrt": torch.sqrt,
    "Identity": lambda data: data,
    "Div": lambda left, right: left.div(right, rounding_mode=None if left.is_floating_point() else "trunc"),
    "Cast": lambda data, to, saturate=1: data.to(TORCH_DTYPES[type_name(to)]),
    "Transpose": lambda data, perm: data.permute(perm),
    "Flatten": lambda data, axis=1: data.reshape(data.shape[:axis].numel(), -1),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Reshape": _reshape,
    "Pad": _pad,
}


def derive_weights(graph: Graph, state: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Dense tensors of the graph's own types. `state` has the model's tensors by name."""

    def own(name: str, dtype: str) -> Tensor:
        # A weight that is named like an input has had ".weight" appended.
        tensor = state[name if name in state else name.removesuffix(".weight")]
        return tensor.detach().to(device, TORCH_DTYPES[dtype])

    values: dict[str, Tensor] = {}
    if (recipe := graph.derivation) is not None:
        values = {
            value.name: own(value.name, type_name(value.type.tensor_type.elem_type)) for value in recipe.graph.input
        }
        values.update({each.name: from_numpy(onnx.numpy_helper.to_array(each)) for each in recipe.graph.initializer})
        for node in recipe.graph.node:
            results = _evaluate(node, [values.get(name) for name in node.input], graph.opset, device)
            values.update(zip(node.output, results, strict=False))
        tests = [values[value.name] for value in recipe.graph.output if value.name not in graph.weights]
        if not all(test.all() for test in tests if test.dtype == torch.bool):
            raise InputError("The model branches on its weights, and these take another branch. Convert it again.")
    return {
        name: (
            values[name].to(device, TORCH_DTYPES[old.dtype]) if name in values else own(name, old.dtype)
        ).contiguous()
        for name, old in graph.weights.items()
    }


def _evaluate(node: onnx.NodeProto, inputs: Sequence[Tensor | None], opset: int, device: torch.device) -> list[Tensor]:
    """Constants stay on the host, as most are sizes or single numbers."""
    attributes: dict[str, Any] = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    if node.op_type == "Constant" and "value" in attributes:
        return [from_numpy(onnx.numpy_helper.to_array(attributes["value"]))]
    if node.op_type in _IN_TORCH:
        try:
            return [_IN_TORCH[node.op_type](*inputs, **attributes)]
        except (TypeError, RuntimeError, KeyError):  # A form that the table lacks, or operands on two devices.
            pass
    feeds = {name: to_numpy(tensor) for name, tensor in zip(node.input, inputs, strict=True) if tensor is not None}
    with np.errstate(all="ignore"):
        results = _reference(node.SerializeToString(), opset).run(None, feeds)
    on_device = any(tensor is not None and tensor.device == device for tensor in inputs)
    return [from_numpy(np.asarray(result)).to(device if on_device else "cpu") for result in results]


@functools.lru_cache(1024)
def _reference(serialized: bytes, opset: int) -> ReferenceEvaluator:
    node = onnx.NodeProto.FromString(serialized)
    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    return ReferenceEvaluator(onnx.helper.make_graph([node], "step", inputs, outputs), opsets={"": opset})
