"""torch.export, and the ONNX exporter built on it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import onnxscript.optimizer
import torch
import torch.export._patches as export_patches
import torch.fx.experimental._config as symbolic_config

from ..._core.graph.graph import Graph
from ..._core.graph.origin import Origin, user_location
from ...errors import Blocker, ExportError
from ..decomposing import decomposing
from ..flat import PREFIX, Flat, as_graph
from ..job import NO_OPERATOR_REMEDY, ExportJob
from .shape_guards import conditions_of

OLDEST_OPSET = 18
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def export(job: ExportJob) -> Graph:
    @contextmanager
    def around() -> Iterator[Sequence[torch.Tensor]]:
        with decomposing(job.model):
            yield ()

    flat = Flat(job.model, job.signature, around)
    dynamic = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for spec in job.engine_spec.inputs
    )
    # Size-oblivious reasoning keeps sizes of 0 and 1 from being special cases.
    with ExitStack() as stack:
        stack.enter_context(symbolic_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        # Without these, a recurrent layer is unrolled to the example's length.
        for name in ("register_lstm_while_loop_decomposition", "register_gru_while_loop_decomposition"):
            stack.enter_context(getattr(export_patches, name, nullcontext)())
        program = torch.export.export(flat, tuple(job.tensors), dynamic_shapes=(dynamic,), strict=False)
        try:
            opset = max(job.opset, OLDEST_OPSET)
            exported = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False, dynamo=True)
        except Exception as error:
            if blockers := _missing_operators(program, opset):
                raise ExportError("The dynamo exporter cannot express these operators:", blockers) from error
            raise
    assert exported is not None
    model = exported.model
    for node in model.graph.all_nodes():
        notes = node.metadata_props
        scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))[:-1]
        node.doc_string = _origin(scopes, notes.get("pkg.torch.onnx.stack_trace")).doc
        notes.clear()
    state = {**dict(flat.named_buffers(remove_duplicate=False)), **dict(flat.named_parameters(remove_duplicate=False))}
    weights = {value: state[name] for name, value in model.graph.initializers.items() if name in state}
    engine_spec = replace(job.engine_spec, conditions=conditions_of(program, job.engine_spec.inputs))
    graph = as_graph(model, list(model.graph.inputs), weights, engine_spec)
    # torch's own clean-up, now that it cannot see the weights' values.
    model = graph.edit()
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    return graph.edited(model)


def _origin(scopes: Sequence[str], stack: str | None) -> Origin:
    submodule = scopes[-1].removeprefix(PREFIX) if scopes and scopes[-1].startswith(PREFIX) else ""
    return Origin(submodule, user_location(_FRAME.findall(stack or "")[::-1]))


def _missing_operators(program: torch.export.ExportedProgram, opset: int) -> list[Blocker]:
    """The exporter stops at its first unknown operator. This finds them all."""
    try:
        from torch.onnx._internal.exporter import _dispatching, _fx_passes, _registration

        registry = _registration.ONNXRegistry.from_torchlib(opset)
        nodes: Any = _fx_passes.decompose_with_registry(program, registry).graph.nodes
        operators = [node for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
        missing = [node for node in operators if _dispatching.dispatch(node, registry)[0] is None]
    except Exception:  # These are torch's private parts. Without them, the exporter's own error is reported.
        return []
    blockers = []
    for node in missing:
        origin = _origin([path for path, _ in node.meta.get("nn_module_stack", {}).values()], node.stack_trace)
        if "assert" not in str(node.target) and "constrain_range" not in str(node.target):
            reason = "the exporter has no ONNX form for it"
            blockers.append(Blocker(node.target.name(), reason, NO_OPERATOR_REMEDY, origin.submodule, origin.location))
    return list(dict.fromkeys(blockers))
