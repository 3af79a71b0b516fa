"""torch.export, and the ONNX exporter built on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
import torch._dynamo.config
import torch.fx.experimental._config as symbolic_config
from torch._guards import detect_fake_mode
from torch.export import Dim, ExportedProgram

from ..._core.calls.relations import expanded, size_of
from ..._core.calls.spec import corner
from ..._core.graph.graph import Graph
from ..._runtime.pytorch.snapshot import Snapshot
from ..decomposing import Decomposing, patched
from ..decompositions.form import held_by
from ..flat import Flat, as_graph
from ..job import ExportJob
from . import decompositions, gradients, recurrent
from .arithmetic import make_exact, shape_function_patches
from .assumptions import Assumptions
from .numbers import method_patches, numbers_as_text
from .origins import keeping_origins, write_origins
from .recording import Recorder
from .translation import decomposed, translated
from .values import example_values

OLDEST_OPSET = 18
_DECOMPOSITIONS = held_by(decompositions, recurrent)


class _ModelFailedError(Exception):
    """Carries the model's error past torch.export, which would print the whole graph so far."""


def export(job: ExportJob) -> Graph:
    with (
        # Size-oblivious reasoning keeps sizes of 0 and 1 from being special cases.
        symbolic_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        # The ONNX graph would drop the assertions. `Assumptions` writes them.
        torch._dynamo.config.patch(do_not_emit_runtime_asserts=True),
        patched(shape_function_patches()),
    ):
        snapshot = Snapshot(job.model)
        try:
            flat, program, assumptions = _trace(job, takes_gradients=False)
        except gradients.TakesGradients:
            snapshot.restore()
            flat, program, assumptions = _trace(job, takes_gradients=True)
        model = _to_onnx(program, assumptions, max(job.opset, OLDEST_OPSET))
    write_origins(model)
    conditions, guards = assumptions.resolve(model)
    related = job.engine_spec.related
    conditions = tuple(replace(each, expression=expanded(each.expression, related)) for each in conditions)
    with keeping_origins(model):
        ir.passes.common.InlinePass()(model)
    state = {**dict(flat.named_buffers(remove_duplicate=False)), **dict(flat.named_parameters(remove_duplicate=False))}
    weights = {
        value: state[name]
        for name, value in model.graph.initializers.items()
        if name in state and not state[name].is_complex()
    }
    engine_spec = replace(job.engine_spec, conditions=conditions, checks=guards)
    graph = as_graph(model, list(model.graph.inputs), weights, engine_spec)
    # torch's own clean-up, now that it cannot see the weights' values.
    model = graph.edit()
    with keeping_origins(model):
        onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    return graph.edited(model)


def _trace(job: ExportJob, takes_gradients: bool) -> tuple[Flat, ExportedProgram, Assumptions]:
    recorder, specs = Recorder(job.model), job.engine_spec.inputs
    axes: dict[Any, str] = {}

    @contextmanager
    def around(tensors: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
        first: dict[str, Any] = {}
        for spec, tensor in zip(specs, tensors, strict=True):
            for axis, size in zip(spec.shape, tensor.shape, strict=True):
                if isinstance(axis, str) and isinstance(size, torch.SymInt):
                    axes[size.node.expr] = axis
                    torch._check(first.setdefault(axis, size) == size)  # Every call is held to this already.
        for formula in (each for each in job.engine_spec.related if each in first):
            with suppress(KeyError):  # torch has fixed one of its axes.
                torch._check(first[formula] == size_of(formula, {k: v for k, v in first.items() if k != formula}))
        faking: Any = detect_fake_mode()
        mode = Decomposing(_DECOMPOSITIONS if takes_gradients else [*_DECOMPOSITIONS, gradients.announced])
        patches = [
            *mode.plain_function_patches(job.model),
            *method_patches(job.model),
            *recurrent.layer_patches(job.model),
        ]
        try:
            with patched(patches), example_values(faking.shape_env, real), recorder, mode, numbers_as_text():
                yield ()
        except Exception as error:
            raise _ModelFailedError from error
        torch._dynamo.config.do_not_emit_runtime_asserts = True  # torch.export has set this, and will set it back.

    flat = Flat(job.model, job.signature, around)
    flat.runner = gradients.with_backward_passes if takes_gradients else None
    state = (*flat.named_parameters(remove_duplicate=False), *flat.named_buffers(remove_duplicate=False))
    real = [*(tensor for _, tensor in state), *job.tensors]
    dynamic = tuple(
        {index: _dimension(job, axis) for index, axis in enumerate(spec.shape) if isinstance(axis, str)}
        for spec in specs
    )
    program = torch.export.export(flat, tuple(job.tensors), dynamic_shapes=(dynamic,), strict=False)
    return flat, program, Assumptions(program, specs, axes, recorder)


def _dimension(job: ExportJob, axis: str) -> Any:
    """Tells torch.export that an axis is never empty, where the profiles say so, and nothing else of its range.

    It would drop, unrecorded, every test that the range decides. But the minimum is later lowered to 1, and an ONNX
    file has no maximum.
    """
    return Dim.AUTO(min=min(1, *(size_of(axis, corner(profile, 0)) for profile in job.engine_spec.profiles)))


def _to_onnx(program: ExportedProgram, assumptions: Assumptions, opset: int) -> ir.Model:
    assumptions.mark_symbols(program)
    program = decomposed(program, opset)
    assumptions.mark_symbols(program)
    assumptions.mark_remaining_sizes(program)
    assumptions.expose_marks(program)
    for module in program.graph_module.modules():
        make_exact(module.graph, assumptions.require)
        module.graph.eliminate_dead_code()
    return translated(program, opset)
