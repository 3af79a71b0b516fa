"""torch's older exporter, which traces. It is quick, and `tracing` makes it safe."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx
import onnx_ir as ir
import torch

from .._graph.graph import Graph
from .._graph.origin import Origin, user_location
from ..errors import Blocker, ExportError
from .decomposing import decomposing
from .flat import Flat, as_graph
from .job import NO_OPERATOR_REMEDY, ExportJob
from .tracing import Guards

NEWEST_OPSET = 20
_FRAME = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)


def is_available() -> bool:
    return hasattr(torch.onnx, "OperatorExportTypes") and hasattr(torch._C, "_jit_pass_onnx")


def export(job: ExportJob) -> Graph:
    if not is_available():
        raise ExportError(f"torch {torch.__version__} no longer has the TorchScript exporter. Leave exporter out.")
    if job.opset > NEWEST_OPSET:
        raise ExportError(f"The TorchScript exporter stops at opset {NEWEST_OPSET}. Leave exporter or opset out.")
    names = [f"t2e_input_{index}" for index in range(len(job.tensors))]
    axes = {
        name: {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for name, spec in zip(names, job.contract.inputs, strict=True)
    }
    with warnings.catch_warnings(record=True) as log:
        warnings.simplefilter("always")
        guards = Guards(job.model, log)

        @contextmanager
        def around() -> Iterator[Sequence[torch.Tensor]]:
            torch._C._jit_set_onnx_log_enabled(False)  # `verbose` keeps source lines, but would print the graph too.
            with guards, decomposing(job.model):
                yield guards.flags

        flat = Flat(job.model, job.signature, around)
        file = io.BytesIO()
        torch.onnx.export(
            flat,
            tuple(job.tensors),
            file,  # type: ignore[arg-type]
            dynamo=False,
            verbose=True,
            opset_version=job.opset,
            input_names=names,
            dynamic_axes=axes,
            export_params=False,
            keep_initializers_as_inputs=True,
            do_constant_folding=False,
            autograd_inlining=False,
            operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
        )
    model = ir.from_proto(onnx.load_model_from_string(file.getvalue()))
    paths = dict(job.model.named_modules(remove_duplicate=False))
    for node in model.graph.all_nodes():
        node.doc_string = Origin(_submodule(node.name or "", paths), user_location(_FRAME.findall(node.doc_string or ""))).doc
    _refuse_foreign_operators(model)
    found = {value.name: value for value in model.graph.inputs}
    state = flat.state_dict(keep_vars=True)
    weights = {value: state[name] for name, value in found.items() if name not in names}
    contract = replace(job.contract, checks=tuple(guards.checks))
    return as_graph(model, [found.get(name) for name in names], weights, contract)


def _submodule(node_name: str, paths: Collection[str]) -> str:
    """From "/model/layer1/layer1.0/relu_2/Relu" to "layer1.0.relu". Names overlap, and later calls are numbered."""
    path = ""
    for scope in node_name.split("/")[2:-1]:
        parents = [path.rsplit(".", depth)[0] for depth in range(path.count(".") + 1)] + [""]
        options = (f"{parent}.{name}".lstrip(".") for parent in parents for name in (scope, scope.rpartition("_")[0]) if name)
        path = next((option for option in options if option in paths), path)
    return path


def _refuse_foreign_operators(model: ir.Model) -> None:
    blockers = {}
    for node in model.graph.all_nodes():
        if node.domain in ("aten", "prim", "torchvision", "org.pytorch.aten", "quantized"):
            origin = Origin.parse(node.doc_string)
            operator = f"{node.domain.removeprefix('org.pytorch.')}::{node.op_type}"
            reason = "the exporter has no ONNX form for it"
            blockers[operator, origin] = Blocker(operator, reason, NO_OPERATOR_REMEDY, origin.submodule, origin.location)
    if blockers:
        real = [blocker for blocker in blockers.values() if not blocker.operator.startswith("prim::")]
        raise ExportError("The TorchScript exporter cannot express these operators:", real or list(blockers.values()))
