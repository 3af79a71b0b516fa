"""The first step of a conversion: the model and its calls, described."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from .._core.arrays import Array
from .._core.calls import structure
from .._core.calls.axes import plan_axes, profile_list, with_relations
from .._core.calls.call import Call, collect_calls
from .._core.calls.probes import synthetic_call
from .._core.calls.signature import Signature
from .._core.calls.spec import EngineSpec, corner
from .._core.calls.stored import StoredCalls
from .._core.gpu.devices import execution_device
from .._core.graph.expansions.apply import expanded
from .._core.graph.expansions.catalog import PLUGIN_OPERATORS, RUNTIME_OPERATORS
from .._core.graph.graph import Graph
from .._core.graph.normalize import with_inputs
from .._core.graph.onnx_files import read_onnx
from .._core.options import Options
from .._core.progress import Clock
from .._runtime.pytorch.memory import from_numpy, to_numpy
from .._runtime.pytorch.model_state import ModelChangesStateError, preserve_state
from .._runtime.pytorch.randomness import PrivateRandomness
from .._verify.model_runner import ModelRunner
from .._verify.reference import OnnxReference, Reference
from .._verify.state import Effects, KeepsStateError, find_effects
from .._verify.torch_reference import TorchReference
from .._verify.verifier import Verifier
from ..errors import Error, InputError
from .counters import with_counter_ranges
from .exporters import exporters_for
from .forms.control_flow import allow_control_flow
from .forms.fake_quantization import with_frozen_quantizers
from .forms.files import loaded
from .forms.programs import with_modes
from .forms.scripts import Scripted
from .job import ExportJob, run_exporter

DEFAULT_OPSET = 20
EXPORT_TIME_LIMIT = 180.0
_LARGE_MODEL = 16 << 20  # Bytes of weights.


@dataclass(frozen=True)
class Source:
    """A model and its calls. `gpu` is where the result will run, or None for ONNX Runtime.

    `exporters` are the ways to a graph, in the order to try them. Each takes a time limit, as a rule `export_limit`.
    `open_minimum` has the axes whose minimum the user has left open. `memo` has the results of the stages so far.
    """

    verifier: Verifier
    engine_spec: EngineSpec
    open_minimum: tuple[str, ...]
    exporters: Mapping[str, Callable[[float | None], Graph]]
    gpu: int | None
    model: nn.Module | None = None
    export_limit: float | None = None
    effects: Effects = field(default_factory=Effects)
    memo: dict[object, Any] = field(default_factory=dict)
    graph: Graph | None = None  # Where there is no `model`.

    @property
    def signature(self) -> Signature:
        return self.verifier.reference.signature

    @property
    def torch_reference(self) -> TorchReference:
        """Only where there is a `model`."""
        assert isinstance(self.verifier.reference, TorchReference)
        return self.verifier.reference


@contextmanager
def described(
    model: Any, example: Any, samples: Iterable[Any] | None, options: Options, clock: Clock | None = None
) -> Iterator[Source]:
    """Meanwhile a module is in eval mode, with no gradients. Afterwards it is as it was, and so are random states."""
    with ExitStack() as stack:
        with (clock or Clock())("describe"):
            if isinstance(model := loaded(model), (str, os.PathLike, onnx.ModelProto)):
                source = _describe_onnx(read_onnx(model, as_written=True), collect_calls(example, samples), options)
            else:
                source = _describe_module(unwrapped(model), collect_calls(example, samples), options, stack)
        stack.callback(source.memo.clear)
        yield source


def unwrapped(model: Any, usable: bool = True) -> nn.Module:
    """The module inside wrappers that only distribute or compile it.

    One that is `usable` has its weights, and is an ordinary module whatever form the model came in.
    """
    if usable and isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, nn.Module):
        raise InputError(
            "model must be an nn.Module, an ExportedProgram, an onnx.ModelProto, or the path of an ONNX, .pt2 or "
            f"TorchScript file, not {model!r:.80}."
        )
    while isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) or "_orig_mod" in model._modules:
        model = model._modules.get("_orig_mod") or model.module
    if isinstance(model, torch.jit.ScriptModule):
        if not usable:
            raise InputError(
                "model is a TorchScript module, which cannot convert itself as a decorated model does. Pass an "
                "example call too."
            )
        return Scripted(copy.deepcopy(model))
    if usable and any(isinstance(value, nn.UninitializedParameter) or value.is_meta for value in model.parameters()):
        raise InputError(
            "The model has lazy or meta parameters without values. Load its weights, or call it once, first."
        )
    return with_frozen_quantizers(with_modes(model)) if usable else model  # type: ignore[no-any-return]


def verifier_for(reference: Reference, calls: Sequence[Sequence[Array]], samples: int, options: Options) -> Verifier:
    verify, allows_tf32 = options.verify, options.precision != "fp32"

    def accept(*sides: Sequence[Array]) -> bool:
        assert callable(verify)
        results = (structure.assemble(reference.signature.result, map(from_numpy, side)) for side in sides)
        return bool(verify(*(each[0] if reference.signature.changes else each for each in results)))

    own = accept if callable(verify) else None
    return Verifier(reference, calls, samples, options.tolerance, own, allows_tf32)


def _describe_module(model: nn.Module, calls: Iterator[Call], options: Options, stack: ExitStack) -> Source:
    allow_control_flow()
    stack.enter_context(preserve_state(model, private_randomness=False))
    with PrivateRandomness():  # A data loader draws its seeds.
        if (first := next(calls, None)) is None:
            raise InputError("An example call is needed: pass one after the model, or samples=[...] that is not empty.")
        reference = TorchReference.of(model, first, calls)
    gpu = execution_device(options.backend, options.device, reference.own.device)
    stack.callback(setattr, reference, "gpu_copy", None)  # An error's traceback must not keep it on the GPU.
    failure = None
    try:
        reference.learn(gpu, options.precision in ("fp16", "bf16"), options._may_write_inputs)
    except Error as error:
        failure = error
    effects = _effects(reference, failure)
    if reference.is_random:
        stack.enter_context(PrivateRandomness())
    verifier = verifier_for(reference, reference.calls, len(reference.calls), options)
    axes = with_relations(
        plan_axes(
            reference.inputs, reference.calls, options.dynamic_axes, options.profiles, False, options._is_lenient
        ),
        reference.calls,
        options.dynamic_axes,
        lambda spec, sizes: not isinstance(verifier.probe(spec, [sizes], ""), str),
    )
    engine_spec = replace(axes.engine_spec, outputs=reference.outputs)
    if not effects.written and engine_spec.profiles[0]:  # A table for the example's size may be there already.
        with suppress(InputError):
            verifier.run_samples(engine_spec)
        if len({str(engine_spec.sizes_of(call)) for call in verifier.calls}) == 1:
            verifier.probe(engine_spec, [corner(engine_spec.profiles[0], 2)], "")
        effects = _effects(reference, None)
    named = {key for each in profile_list(options.profiles) for key in each}
    engine_spec = with_counter_ranges(engine_spec, verifier, named)
    ways = exporters_for(options.exporter, model, options._is_steady_state)

    def export(name: str, limit: float | None) -> Graph:
        cold = effects.cold if engine_spec.profiles[0] else {}
        runner = reference.own if cold else _runner_to_trace(reference, name)
        tensors = runner.tensors(_call_to_trace(verifier, engine_spec))
        opset = options.opset or DEFAULT_OPSET
        job = ExportJob(runner.model, reference.signature, engine_spec, tensors, opset, options.refittable)
        try:
            return run_exporter(name, ways[name], job, limit, cold)
        finally:
            reference.own.restore()  # A copy's hooks may write to the model that it was made from.

    exporters = {name: functools.partial(export, name) for name in ways}
    open_minimum = tuple(engine_spec.profiles[0]) if options._tries_size_one else axes.open_minimum
    limit = options.timeout or (EXPORT_TIME_LIMIT if options.exporter == "auto" and len(ways) > 1 else None)
    return Source(verifier, engine_spec, open_minimum, exporters, gpu, model, limit, effects)


def _effects(reference: TorchReference, failure: Error | None) -> Effects:
    """If a run so far has set an attribute, searches for state, which no one graph can hold. Then raises `failure`."""
    calls = [runner.writing_call for runner in (reference.own, reference.gpu_copy) if runner and runner.writing_call]
    effects = Effects()
    if calls or isinstance(failure, ModelChangesStateError):
        reference.own.restore()
        effects = find_effects(reference.own, reference.signature, calls[0] if calls else reference.calls[0])
    if effects.state:
        raise KeepsStateError(effects.state)
    if failure is not None:
        raise failure
    return effects


def _runner_to_trace(reference: TorchReference, exporter: str) -> ModelRunner:
    """A trace runs the model, which on the CPU can take a minute. torch.export computes only shapes."""
    is_large = sum(tensor.nbytes for tensor in reference.model.parameters() if not tensor.is_sparse) >= _LARGE_MODEL
    return (is_large and exporter != "dynamo" and reference.gpu_copy) or reference.own


def _call_to_trace(verifier: Verifier, engine_spec: EngineSpec) -> Sequence[Array]:
    """One with no dynamic size of 0 or 1, which models and exporters treat as special."""
    for call in verifier.calls:
        if min(engine_spec.sizes_of(call).values(), default=2) > 1:
            return call
    call = verifier.calls[0]
    sizes = engine_spec.sizes_of(call)
    test_input = verifier.probe(engine_spec, [{axis: max(size, 2) for axis, size in sizes.items()}], "")
    return call if isinstance(test_input, str) else test_input.arrays


def _describe_onnx(graph: Graph, calls: Iterable[Call], options: Options) -> Source:
    if options.exporter != "auto":
        raise InputError(f"exporter={options.exporter!r} has no meaning for an ONNX model. Leave it out.")
    if options.refittable:
        raise InputError("refittable=True needs an nn.Module, as refit takes one. Leave it out for an ONNX model.")
    declared = graph.engine_spec
    signature = Signature.of_graph([spec.name for spec in declared.inputs], [spec.name for spec in declared.outputs])
    flat = (signature.flatten(c.args, c.kwargs, lambda v: isinstance(v, (torch.Tensor, np.ndarray))) for c in calls)
    arrays = StoredCalls([to_numpy(v) if isinstance(v, torch.Tensor) else v for v in values] for values in flat)
    axes = plan_axes(declared.inputs, arrays, options.dynamic_axes, options.profiles, declared=True)
    engine_spec = replace(axes.engine_spec, outputs=declared.outputs)
    graph = with_inputs(graph, engine_spec)
    graph = graph if options.plugins else expanded(graph, PLUGIN_OPERATORS)  # ONNX Runtime runs the others as they are.
    standard = functools.cache(lambda: expanded(graph, RUNTIME_OPERATORS))
    seen = arrays or [synthetic_call(engine_spec, corner(engine_spec.profiles[0], 1))]
    verifier = verifier_for(OnnxReference(graph, signature), seen, len(arrays), options)
    gpu = execution_device(options.backend, options.device)
    return Source(verifier, engine_spec, axes.open_minimum, {"onnx": lambda _: standard()}, gpu, graph=graph)
