"""The model as exporters like it, tensors in and tensors out, and their graph as we like it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import nn

from .._core.arrays import StoredArray
from .._core.calls import structure
from .._core.calls.signature import Signature
from .._core.calls.spec import EngineSpec
from .._core.graph.graph import Graph
from .._core.graph.normalize import normalize
from .._core.graph.ops import Ops, fresh_names
from .._core.storage.spool import Spool
from .._runtime.pytorch.memory import is_tensor, to_numpy
from .decompositions.complex_numbers import Pair

PREFIX = "model."


class Flat(nn.Module):
    """`around` gets the inputs, and is entered for the run. The tensors that it yields follow the model's outputs."""

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        around: Callable[[Sequence[torch.Tensor]], contextlib.AbstractContextManager[Sequence[torch.Tensor]]],
    ) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._signature = signature
        self._around = around
        self.runner: Callable[..., Sequence[torch.Tensor]] | None = None  # It gets `run` and the inputs.
        self.fixed: Mapping[int, torch.Tensor] = {}  # By position, inputs that become constants under a guard.

    def train(self, mode: bool = True) -> Flat:
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Without the packed weights and the settings of quantized layers, which the tracer cannot take as inputs."""
        entries = super().state_dict(*args, **kwargs)
        for name in [name for name, value in entries.items() if not is_tensor(value) or value.is_quantized]:
            del entries[name]
        return entries

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run(*tensors) if self.runner is None else tuple(self.runner(self.run, tensors))

    def run(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with self._around(tensors) as extra:
            held = {at: each.clone() for at, each in self.fixed.items() if torch.equal(tensors[at], each)}
            call = self._signature.call([held.get(at, tensor) for at, tensor in enumerate(tensors)])
            result = self._signature.run(self.model, call)
            outputs = structure.flatten(self._signature.result, result, _is_traced_tensor, _same_number)
            outputs = [tensor.clone() for tensor in outputs]  # As a use, which brings in what was written to views.
        return (*outputs, *extra)


def _is_traced_tensor(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, Pair)


def _same_number(expected: Any, actual: Any) -> bool:
    """A size in the output is a symbol while tracing. Comparing it makes the exporter guard it."""
    traced = isinstance(actual, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
    return traced and isinstance(expected, (int, float)) and bool(actual == expected)


def as_graph(
    model: ir.Model,
    inputs: Sequence[ir.Value | None],
    weights: Mapping[ir.Value, torch.Tensor],
    engine_spec: EngineSpec,
) -> Graph:
    """Gives inputs, outputs and weights the user's names. `inputs` has None where the exporter dropped one."""
    graph = model.graph
    if model.functions:
        ir.passes.common.InlinePass()(model)
    names = fresh_names(model)
    ops = Ops(model.opset_imports[""], names)
    ranks = [len(spec.shape) for spec in engine_spec.outputs] + [1] * len(engine_spec.checks)
    outputs = [ops.Identity(value) for value in graph.outputs]
    graph.extend(ops.nodes)
    graph.outputs[:] = outputs
    output_names = [spec.name for spec in engine_spec.outputs] + [guard.name for guard in engine_spec.checks]
    wanted = {value: spec.name for value, spec in zip(inputs, engine_spec.inputs, strict=True) if value is not None}
    wanted.update(zip(outputs, output_names, strict=True))
    for value in weights:
        if value.is_initializer():
            del graph.initializers[str(value.name)]
        name = str(value.name).removeprefix(PREFIX)
        wanted[value] = name + ".weight" * (name in wanted.values())
    taken = set(wanted.values())
    for value in (*list(graph.initializers.values()), *(v for node in graph.all_nodes() for v in node.outputs)):
        if value.name in taken:
            value.name = next(names)
    for value, name in wanted.items():
        value.name = name
    for value, rank in zip(outputs, ranks, strict=True):
        value.shape = ir.Shape([None] * rank)

    spool = Spool()
    stored = {str(value.name): StoredArray.of(to_numpy(tensor), spool) for value, tensor in weights.items()}
    for value, tensor in weights.items():
        value.const_value, value.shape = None, ir.Shape(tensor.shape)
    graph.inputs[:] = [*filter(None, inputs), *weights]
    normalize(model, engine_spec.inputs)
    return Graph(onnx.ModelProto(), stored, engine_spec).edited(model)
