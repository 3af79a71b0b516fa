"""torch's older exporter, which traces. It is quick, and `tracing` makes it safe."""

from __future__ import annotations

import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..._core.graph.graph import Graph
from ..._core.graph.origin import Origin, user_location
from ..._runtime.pytorch.snapshot import Snapshot
from ...errors import Blocker, ExportError
from ..decomposing import Decomposing
from ..flat import PREFIX, Flat, as_graph
from ..forms.scripts import Scripted
from ..job import NO_OPERATOR_REMEDY, ExportJob, NotApplicableError
from ..quiet import captured_warnings
from .cells import swap_cells
from .decompositions.catalog import DECOMPOSITIONS
from .functions import compiled_functions
from .numbers import GUARDS_EXTREMES
from .patches import process_wide_patches, safe_reshapes, single_trace
from .quantized import QuantizedTensors
from .tracing import GuardRecorder
from .views import Views

Scopes = Sequence[dict[str, Any]]
NEWEST_OPSET = 20
_QUANTIZED_LAYERS = ("torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")
_FRAME = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)


class _TracedConvolutions(TorchFunctionMode):
    """Runs convolutions outside the dispatch modes. Inside one the tracer misses them, and freezes their results."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with _disable_current_modes() if getattr(func, "__name__", "").startswith("conv") else nullcontext():
            return func(*args, **(kwargs or {}))


def is_available() -> bool:
    return hasattr(torch.onnx, "OperatorExportTypes") and hasattr(torch._C, "_jit_pass_onnx")


def export(job: ExportJob) -> Graph:
    return _finish(*_trace(job, ())[:3])


def export_keeping_numbers(job: ExportJob) -> Graph:
    """Traces again, with stand-ins for `int`, `min`, `range` and their like where the model reads tensors by them.

    This is not the first choice, as the code after such a call may need a plain number.
    """
    snapshot = Snapshot(job.model)
    try:
        readers = _trace(job, ())[3]
        snapshot.restore()
        if readers:
            return _finish(*_trace(job, readers)[:3])
    except Exception:  # The first choice's error is the one to show.
        raise NotApplicableError from None
    raise NotApplicableError


def export_steady_state(job: ExportJob) -> Graph:
    """Keeps the numbers too, but `min(position, longest)` becomes `longest`, under a guard.

    So do integer inputs that are the same in all calls, such as the length of a chunk, as they may set sizes.
    """
    ranges = [job.engine_spec.values.get(spec.name) for spec in job.engine_spec.inputs]
    job = replace(job, fixed=tuple(at for at, each in enumerate(ranges) if each and each[0] == each[2]))
    token = GUARDS_EXTREMES.set(True)
    try:
        return export_keeping_numbers(job)
    except NotApplicableError:  # No other exporter follows this one.
        raise ExportError("The model cannot be traced in its steady state.") from None
    finally:
        GUARDS_EXTREMES.reset(token)


def _trace(job: ExportJob, readers: Scopes) -> tuple[ir.Model, Flat, ExportJob, Scopes]:
    for module in job.model.modules() if job.refittable else ():  # The tracer makes constants of all other tensors.
        floats = {name for name, each in module._buffers.items() if each is not None and each.is_floating_point()}
        module._non_persistent_buffers_set.difference_update(floats)
    is_quantized = any(type(module).__module__.startswith(_QUANTIZED_LAYERS) for module in job.model.modules())
    has_scripts = any(isinstance(module, torch.jit.ScriptModule) for module in job.model.modules())
    # The exporter's passes fail under a dispatch mode, so those are active only while the model runs.
    with captured_warnings() as log, _disable_current_modes() as dispatch_modes:
        recorder = GuardRecorder(job.model, log)

        @contextmanager
        def around(_: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
            torch._C._jit_set_onnx_log_enabled(False)  # `verbose` keeps source lines, but would print the graph too.
            mode = Decomposing(DECOMPOSITIONS)
            with (
                ExitStack() as stack,
                process_wide_patches(job.model, mode, readers, recorder),
                _TracedConvolutions() if dispatch_modes else nullcontext(),
                Views(),
                recorder,
                mode,
                QuantizedTensors() if is_quantized else nullcontext(),
            ):
                for each in reversed(dispatch_modes):
                    stack.enter_context(each)
                yield recorder.flags

        flat = Flat(job.model, job.signature, around)
        flat.fixed = {at: job.tensors[at].clone() for at in job.fixed}
        with safe_reshapes(), single_trace():
            model = _run(_as_one_script(flat, job) if has_scripts else flat, job, verbose=not has_scripts)
    for number, at in enumerate(job.fixed):  # These come first, and from no line of the model.
        message = f"{job.engine_spec.inputs[at].name!r} was {job.tensors[at].tolist()} when it was traced."
        recorder.guards[number] = replace(recorder.guards[number], message=message)
    guarded = replace(job, engine_spec=replace(job.engine_spec, checks=tuple(recorder.guards)))
    return model, flat, guarded, list(recorder.readers.values())


def export_scripted(job: ExportJob) -> Graph:
    """Compiles the model's source instead of tracing it, which turns a Python loop into a Loop."""
    if not job.signature.is_plain or any(tree.kind == "value" for tree in job.signature.result.walk()):
        raise NotApplicableError
    try:
        swap_cells(job.model)
        with compiled_functions(job.model):
            scripted = torch.jit.script(job.model)
        graph = _finish(_run(scripted, job, verbose=False), job.model, job)
    except Exception:  # Most models are not written in the subset of Python that compiles.
        raise NotApplicableError from None
    if "Loop" not in graph.operators:  # TensorRT's If is no gain on a guard, as it cannot change a shape.
        raise NotApplicableError
    return graph


def export_compiled(job: ExportJob) -> Graph:
    """For a model that is TorchScript already. Tracing a call of it copies its graph, with its branches and loops."""
    assert isinstance(job.model, Scripted)
    flat = Flat(job.model._script, job.signature, lambda _: nullcontext(()))
    with _disable_current_modes(), safe_reshapes():
        return _finish(_run(_as_one_script(flat, job), job, verbose=False), flat, job)


def _as_one_script(flat: Flat, job: ExportJob) -> torch.nn.Module:
    """The exporter's own trace cannot call a TorchScript module, but this one can."""
    return torch.jit.trace(flat, tuple(job.tensors), check_trace=False)  # type: ignore[no-any-return]


def _input_names(job: ExportJob) -> list[str]:
    return [f"t2e_input_{index}" for index in range(len(job.tensors))]


def _run(module: torch.nn.Module, job: ExportJob, verbose: bool) -> ir.Model:
    if job.opset > NEWEST_OPSET:
        raise ExportError(f"The TorchScript exporter stops at opset {NEWEST_OPSET}. Leave exporter or opset out.")
    axes = {
        name: {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for name, spec in zip(_input_names(job), job.engine_spec.inputs, strict=True)
    }
    file = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(job.tensors),
        file,  # type: ignore[arg-type]
        dynamo=False,
        verbose=verbose,
        opset_version=job.opset,
        input_names=_input_names(job),
        dynamic_axes=axes,
        export_params=False,
        keep_initializers_as_inputs=True,
        do_constant_folding=False,
        autograd_inlining=False,
        operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
    )
    return ir.from_proto(onnx.load_model_from_string(file.getvalue()))


def _finish(model: ir.Model, owner: torch.nn.Module, job: ExportJob) -> Graph:
    """The graph's inputs are the call's tensors, and the weights under the names that `owner` has for them."""
    paths = dict(owner.named_modules(remove_duplicate=False))
    for node in model.graph.all_nodes():
        location = user_location(_FRAME.findall(node.doc_string or ""))
        node.doc_string = Origin(_submodule(node.name or "", paths), location).doc
    _refuse_foreign_operators(model)
    found, names = {str(value.name): value for value in model.graph.inputs}, _input_names(job)
    state = {**dict(owner.named_buffers(remove_duplicate=False)), **owner.state_dict(keep_vars=True)}
    weights = {value: state[name] for name, value in found.items() if name not in names}
    return as_graph(model, [found.get(name) for name in names], weights, job.engine_spec)


def _submodule(node_name: str, paths: Collection[str]) -> str:
    """From "/model/layer1/layer1.0/relu_2/Relu" to "layer1.0.relu". Names overlap, and later calls are numbered."""
    path = ""
    for scope in node_name.split("/")[1:-1]:
        parents = [path.rsplit(".", depth)[0] for depth in range(path.count(".") + 1)] + [""]
        options = (
            f"{parent}.{name}".lstrip(".") for parent in parents for name in (scope, scope.rpartition("_")[0]) if name
        )
        path = next((option for option in options if option in paths), path)
    return "" if path == "model" else path.removeprefix(PREFIX)


def _refuse_foreign_operators(model: ir.Model) -> None:
    blockers = {}
    for node in model.graph.all_nodes():
        if node.domain in ("aten", "prim", "torchvision", "org.pytorch.aten", "quantized"):
            origin = Origin.parse(node.doc_string)
            operator = f"{node.domain.removeprefix('org.pytorch.')}::{node.op_type}"
            reason = "the exporter has no ONNX form for it"
            blockers[operator, origin] = Blocker(
                operator, reason, NO_OPERATOR_REMEDY, origin.submodule, origin.location
            )
    if blockers:
        real = [blocker for blocker in blockers.values() if not blocker.operator.startswith("prim::")]
        raise ExportError("The TorchScript exporter cannot express these operators:", real or list(blockers.values()))
