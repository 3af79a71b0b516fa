"""Putting a model's present weights into a converted module, and verifying it again."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from .._core.arrays import Array, StoredArray
from .._core.calls import structure
from .._core.calls.call import collect_calls
from .._core.calls.probes import synthetic_call
from .._core.engine import Engine
from .._core.graph.graph import Graph
from .._core.options import Options
from .._core.program import Basis, Part, Program, StoredTestCase
from .._core.storage.spool import Bytes, Deferred, Spool, spooled
from .._export.describe import unwrapped, verifier_for
from .._runtime.executor import Executor
from .._runtime.on_tensorrt import TensorRTExecutor
from .._runtime.pytorch.calls import input_tensors
from .._runtime.pytorch.executors import executor_for, torch_device
from .._runtime.pytorch.hybrid import private_copy, stored_state
from .._runtime.pytorch.memory import from_numpy, is_tensor, to_numpy
from .._runtime.pytorch.model_state import layout_of, model_state, preserve_state
from .._verify.reference import ReferenceFailedError
from .._verify.torch_reference import TorchReference
from .._verify.verifier import Findings, MismatchError
from ..errors import InputError, VerificationError
from .constants import require_same_constants
from .rebuild import rebuild
from .weights import derive_weights

# For each running engine, a token for the weights that it has now.
_holding: weakref.WeakKeyDictionary[TensorRTExecutor, object] = weakref.WeakKeyDictionary()


def refit(
    program: Program,
    running: Sequence[Executor],
    basis: Basis,
    gpu: int | None,
    model: nn.Module,
    samples: Iterable[Any] | None,
    wrap: Callable[[Program, Sequence[Executor], nn.Module | None], Callable[..., Any]],
    *,
    is_shared: bool,
    has_fallback: bool,
    compares_constants: bool,
) -> tuple[Program, list[Executor], nn.Module | None]:
    """The program with the model's weights, its executors and, with `has_fallback`, a copy of the model.

    `wrap` makes of those three a function of the input tensors. Executors that are `is_shared` keep their weights.
    """
    start, model, device = time.perf_counter(), unwrapped(model), torch_device(gpu)
    _require_same_architecture(program, model)
    if compares_constants:
        require_same_constants(model, program, basis)
    with preserve_state(model), contextlib.ExitStack() as undo:
        parts, executors = [], []
        for part, executor in zip(program.parts, running, strict=True):
            owner = model.get_submodule(part.path.partition("[")[0])
            weights = derive_weights(part.graph, model_state(owner), device)
            copies = {name: StoredArray.of(to_numpy(t.to("cpu", copy=True)), None) for name, t in weights.items()}
            graph = replace(part.graph, weights=copies)
            if isinstance(executor, TensorRTExecutor):
                _require_refittable(part, graph.weights)
                if is_shared:  # A deep copy must keep the weights that it has.
                    executor = executor_for(part, gpu, program.cuda_graphs, basis.plugins)
                else:
                    undo.callback(_put_back, executor, part, _holding.pop(executor, None))
                assert isinstance(executor, TensorRTExecutor)
                executor.refit(weights)
            else:
                executor = executor_for(replace(part, graph=graph), None, program.cuda_graphs, basis.plugins)
            parts.append(_with_weights(part, graph, executor, gpu, basis))
            executors.append(executor)
        twin = private_copy(model, device) if has_fallback else None
        host = program.host and replace(program.host, state=stored_state(model))
        program = replace(program, parts=parts, host=host)
        reference = TorchReference.like(model, program.signature, program.engine_spec, basis.on_cpu, program.is_random)
        findings = _verify(program, wrap(program, executors, twin), gpu, reference, samples, basis)
        parts = [replace(part, test_case=_renewed(part, reference) if host is None else None) for part in parts]
        undo.pop_all()
    report = replace(program.report, seconds={**program.report.seconds, "refit": time.perf_counter() - start})
    if findings is not None:
        checked = [f"{label}, after a refit" for label in findings.checked]
        report = replace(report, errors=findings.errors, tolerances=findings.tolerances, checked=checked)
    return replace(program, parts=parts, report=report), executors, twin


def _put_back(executor: TensorRTExecutor, part: Part, token: object) -> None:
    executor.take_weights_of(part.graph)
    _holding[executor] = token


def _require_same_architecture(program: Program, model: nn.Module) -> None:
    if program.layout is None:
        raise InputError("This module cannot be refitted. Convert its nn.Module with refittable=True.")
    if any(part.graph.lacks_graph for part in program.parts):
        raise InputError(
            "This module was saved with graph=False, which leaves out how its weights are derived, so it cannot "
            "be refitted. Save it with its graph."
        )
    layout = layout_of(model)
    if odd := sorted(name for name in {*layout, *program.layout} if layout.get(name) != program.layout.get(name)):
        raise InputError(
            f"The model is not the architecture that was converted: its {odd[0]!r} is {layout.get(odd[0], 'missing')}, "
            f"and the engine's is {program.layout.get(odd[0], 'missing')}. The engine is unchanged."
        )


def _require_refittable(part: Part, weights: Mapping[str, StoredArray]) -> None:
    assert part.engine is not None
    for name in weights.keys() - part.engine.refittable:
        if weights[name].data.read() != part.graph.weights[name].data.read():
            raise InputError(f"{name!r} has changed, but TensorRT has built its value in. Convert the model again.")


def _with_weights(part: Part, graph: Graph, executor: Executor, gpu: int | None, basis: Basis) -> Part:
    """Its plan is made when it is asked for: from the running engine if that still has these weights, else anew."""
    token, running, old = object(), weakref.ref(executor), part.engine
    if isinstance(executor, TensorRTExecutor):
        _holding[executor] = token
    # Without the earlier plan, which would keep every earlier set of weights alive.
    bare = replace(part, graph=graph, engine=old and replace(old, graph=graph, stored_plan=spooled(b"")))

    def plan() -> Bytes:
        current = running()
        if isinstance(current, TensorRTExecutor) and _holding.get(current) is token:
            return spooled(current.serialized())
        built: Engine | None = rebuild(bare, gpu, Options(plugins=basis.plugins, refittable=True)).engine
        assert built is not None
        return built.stored_plan

    return replace(bare, engine=bare.engine and replace(bare.engine, stored_plan=Deferred(plan)))


def _verify(
    program: Program,
    module: Callable[..., Any],
    gpu: int | None,
    reference: TorchReference,
    samples: Iterable[Any] | None,
    basis: Basis,
) -> Findings | None:
    if not basis.verify:
        return None
    signature, engine_spec, test_case = program.signature, program.engine_spec, program.parts[0].test_case
    calls: Sequence[Sequence[Array]] = basis.samples
    if samples is not None:
        flat = (input_tensors(signature, call.args, call.kwargs) for call in collect_calls(None, samples))
        calls = [[to_numpy(tensor) for tensor in tensors] for tensors in flat]
    if not calls and test_case is not None and program.host is None:
        calls = [[stored.read() for stored in test_case.inputs]]
    calls = calls or [synthetic_call(engine_spec, {axis: opt for axis, (_, opt, _) in engine_spec.profiles[0].items()})]

    def run(arrays: Sequence[Array]) -> list[Array]:
        result = module([from_numpy(array) for array in arrays])
        return [to_numpy(tensor) for tensor in structure.flatten(signature.result, result, is_tensor)]

    verifier = verifier_for(reference, calls, len(calls), Options(verify=basis.verify, tolerance=basis.tolerance))
    try:
        graph = replace(program.parts[0].graph, engine_spec=engine_spec)
        return verifier.recheck(run, graph, gpu is not None, program.report.tolerance)
    except MismatchError as mismatch:
        cause = "Its layers' values have left the ranges that its precision was chosen for, or the" * bool(
            program.report.reduced_share
        )
        raise VerificationError(
            f"With the new weights, the engine differs from PyTorch. {mismatch.summary} "
            f"{cause or 'The'} model computes something else now. Convert it again. The engine keeps its old weights."
        ) from None


def _renewed(part: Part, reference: TorchReference) -> StoredTestCase | None:
    if part.test_case is None:
        return None
    try:
        outputs = reference.run_as_verified([stored.read() for stored in part.test_case.inputs])
    except ReferenceFailedError:
        return None
    spool = Spool()
    return StoredTestCase(part.test_case.inputs, [StoredArray.of(array, spool) for array in outputs])
