"""The first step of a conversion: the model and its calls, described."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from .._core.arrays import Array
from .._core.calls import structure
from .._core.calls.axes import plan_axes
from .._core.calls.call import Call, collect_calls
from .._core.calls.probes import made_up_call
from .._core.calls.signature import Signature
from .._core.calls.spec import Contract, corner
from .._core.calls.stored import StoredCalls
from .._core.graph.graph import Graph
from .._core.graph.normalize import with_inputs
from .._core.graph.onnx_files import read_onnx
from .._core.options import Options
from .._runtime.pytorch.memory import from_numpy, to_numpy
from .._runtime.pytorch.model_state import borrowed
from .._verify.reference import OnnxOriginal, Original
from .._verify.torch_reference import TorchOriginal
from .._verify.verifier import Judge
from ..errors import InputError
from .job import ExportJob, run_exporter
from .torchscript import exporter as torchscript

DEFAULT_OPSET = 20
EXPORT_TIME_LIMIT = 180.0
KEEPING_NUMBERS = "torchscript (numbers kept)"


@dataclass(frozen=True)
class Source:
    """`exporters` are the ways to a raw graph, in the order to try them."""

    judge: Judge
    contract: Contract
    open_minimum: tuple[str, ...]
    exporters: Mapping[str, Callable[[], Graph]]
    model: nn.Module | None = None
    device: torch.device | None = None

    @property
    def signature(self) -> Signature:
        return self.judge.original.signature


@contextmanager
def described(model: Any, example: Any, samples: Iterable[Any] | None, options: Options) -> Iterator[Source]:
    if isinstance(model, (str, os.PathLike, onnx.ModelProto)):
        yield _describe_onnx(read_onnx(model), collect_calls(example, samples), options)
        return
    model = unwrapped(model)
    with borrowed(model):
        calls = collect_calls(example, samples)
        if (first := next(calls, None)) is None:
            raise InputError("An example call is needed: pass one after the model, or samples=[...] that is not empty.")
        yield _describe_module(TorchOriginal.of(model, first, calls), options)


def unwrapped(model: Any, usable: bool = True) -> nn.Module:
    """The module inside wrappers that only distribute or compile it. One that is `usable` has its weights."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be an nn.Module, an ONNX file's path or an onnx.ModelProto, not {model!r:.80}.")
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or "_orig_mod" in model._modules:
        model = model._modules.get("_orig_mod") or model.module
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError(
            "model is a TorchScript module. Pass the nn.Module that it was made from, or an ONNX file of it."
        )
    if usable and any(isinstance(value, nn.UninitializedParameter) or value.is_meta for value in model.parameters()):
        raise InputError(
            "The model has lazy or meta parameters without values. Load its weights, or call it once, first."
        )
    return model  # type: ignore[no-any-return]


def judge_for(original: Original, calls: Sequence[Sequence[Array]], samples: int, options: Options) -> Judge:
    verify, allows_tf32 = options.verify, options.precision != "fp32"

    def accept(*sides: Sequence[Array]) -> bool:
        assert callable(verify)
        return bool(verify(*(structure.assemble(original.signature.result, map(from_numpy, side)) for side in sides)))

    own = accept if callable(verify) else None
    return Judge(original, calls, samples, options.tolerance, own, allows_tf32, options._may_decline)


def _describe_module(original: TorchOriginal, options: Options) -> Source:
    model = original.model
    axes = plan_axes(original.inputs, original.calls, options.dynamic_axes, options.profiles)
    contract = replace(axes.contract, outputs=original.outputs)
    judge = judge_for(original, original.calls, len(original.calls), options)
    traced = functools.cache(lambda: _call_to_trace(judge, contract))
    ways = {
        "torchscript": torchscript.export,
        "torchscript (scripted)": torchscript.export_scripted,
        KEEPING_NUMBERS: torchscript.export_keeping_numbers,
        "dynamo": _dynamo_export,
    }
    wanted = "dynamo" if options.exporter == "auto" and not torchscript.is_available() else options.exporter
    names = [name for name in ways if wanted == "auto" or name.startswith(wanted)]
    limit = options.timeout or (EXPORT_TIME_LIMIT if wanted == "auto" else None)

    def export(name: str) -> Graph:
        job = ExportJob(model, original.signature, contract, original.tensors(traced()), options.opset or DEFAULT_OPSET)
        return run_exporter(name, ways[name], job, limit)

    exporters = {name: functools.partial(export, name) for name in names}
    open_minimum = tuple(contract.profiles[0]) if options._tries_size_one else axes.open_minimum
    return Source(judge, contract, open_minimum, exporters, model, original.device)


def _dynamo_export(job: ExportJob) -> Graph:
    from .dynamo import exporter as dynamo  # It takes seconds to import, and is often not needed.

    return dynamo.export(job)


def _call_to_trace(judge: Judge, contract: Contract) -> Sequence[Array]:
    """One with no dynamic size of 0 or 1, which models and exporters treat as special."""
    for call in judge.calls:
        if min(contract.sizes_of(call).values(), default=2) > 1:
            return call
    call = judge.calls[0]
    sizes = contract.sizes_of(call)
    trial = judge.probe(contract, [{axis: max(size, 2) for axis, size in sizes.items()}], "")
    return call if isinstance(trial, str) else trial.arrays


def _describe_onnx(graph: Graph, calls: Iterable[Call], options: Options) -> Source:
    if options.exporter != "auto":
        raise InputError(f"exporter={options.exporter!r} has no meaning for an ONNX model. Leave it out.")
    if options.refittable:
        raise InputError("refittable=True needs an nn.Module, as refit takes one. Leave it out for an ONNX model.")
    declared = graph.contract
    signature = Signature.of_graph([spec.name for spec in declared.inputs], [spec.name for spec in declared.outputs])
    flat = (signature.flatten(c.args, c.kwargs, lambda v: isinstance(v, (torch.Tensor, np.ndarray))) for c in calls)
    arrays = StoredCalls([to_numpy(v) if isinstance(v, torch.Tensor) else v for v in values] for values in flat)
    axes = plan_axes(declared.inputs, arrays, options.dynamic_axes, options.profiles, declared=True)
    contract = replace(axes.contract, outputs=declared.outputs)
    graph = with_inputs(graph, contract)
    seen = arrays or [made_up_call(contract, corner(contract.profiles[0], 1))]
    judge = judge_for(OnnxOriginal(graph, signature), seen, len(arrays), options)
    return Source(judge, contract, axes.open_minimum, {"onnx": lambda: graph})
