"""The whole job: describe the call, make one engine or several, measure, and wrap."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .._build.builder.choice import choose_variant
from .._core.clock import Clock
from .._core.gpu.devices import execution_device
from .._core.gpu.tensorrt import RTX
from .._core.options import Options
from .._core.program import Program
from .._export.describe import Source, described
from .._runtime.pytorch.hybrid import private_copy
from .._runtime.pytorch.model_state import layout_of
from .._verify.torch_reference import TorchReference
from ..errors import BuildError, ConversionWarning, ExportError, VerificationError
from ..runtime import Basis, EngineModule, torch_device
from .attempt import Target, UnsupportedPrecisionError
from .fallback.partition import convert_in_parts
from .tuning import slowdown, time_both
from .whole import convert_whole

_SAMPLES_FOR_REFITS = 4


def convert_now(model: Any, example: Any, samples: Iterable[Any] | None, options: Options) -> EngineModule:
    with described(model, example, samples, options) as source:
        gpu = execution_device(options.backend, options.device, source.device)
        target = Target(gpu, None if options.backend == "onnxruntime" else choose_variant(gpu))
        try:
            module = _in_one_engine(source, target, options)
        except (ExportError, BuildError, VerificationError) as error:
            if options.fallback == "error" or source.model is None or isinstance(error, UnsupportedPrecisionError):
                raise
            module = convert_in_parts(source, target, options, error)
        if options.refittable:
            _allow_refits(module, source, options)
        if gpu is not None and (times := time_both(module, source)):
            report = replace(module.report, milliseconds=times, speedup=times["PyTorch"] / times["converted"])
            module._program = replace(module._program, report=report)
        warning = " ".join(filter(None, [*_shortfalls(module, target, options), slowdown(module, source)]))
    if warning:
        warnings.warn(warning, ConversionWarning, stacklevel=3)
    return module


def _in_one_engine(source: Source, target: Target, options: Options) -> EngineModule:
    clock = Clock()
    whole = convert_whole(source, target, options, clock)
    report, fallback_model = replace(whole.report, seconds=clock.seconds), None
    branches = any(guard.kind != "bound" and guard.on_data for guard in whole.part.graph.engine_spec.checks)
    if branches and options.fallback == "torch" and source.model is not None:
        fallback_model = private_copy(source.model, torch_device(target.gpu))
        report = replace(report, notes=[*report.notes, "A call whose data takes another branch runs in PyTorch."])
    module = EngineModule(
        Program([whole.part], report, options.cuda_graphs), [whole.executor], target.gpu, fallback_model
    )
    module._basis = Basis(exported=whole.exported)
    return module


def _allow_refits(module: EngineModule, source: Source, options: Options) -> None:
    reference = source.verifier.reference
    assert isinstance(reference, TorchReference)
    module._program = replace(module._program, layout=layout_of(reference.model))
    module._basis = replace(
        module._basis,
        samples=source.verifier.calls[:_SAMPLES_FOR_REFITS],
        verify=options.verify,
        tolerance=options.tolerance,
        on_cpu=reference.inputs_on_cpu,
        plugins=options.plugin_paths,
    )


def _shortfalls(module: EngineModule, target: Target, options: Options) -> list[str]:
    sentences, report = [], module.report
    if target.gpu is None and options.backend == "auto":
        sentences.append("No GPU was found, so calls run the graph on ONNX Runtime's CPU provider.")
        built = "The TensorRT engine was built, and save() stores it for a GPU."
        sentences.append(built if target.variant else f"To build the engine here all the same, run: {RTX.install_hint}")
    if target.gpu is None and options.tune:
        sentences.append("Nothing was tuned, as timing takes a GPU.")
    if report.reduced_share == 0:
        sentences.append(f"No product could run in {options.precision}. The report says why.")
    if left := report.left_in_torch:
        names = ", ".join(dict.fromkeys(repr(part["submodule"]) if part["submodule"] else "forward" for part in left))
        share = f"{report.engine_share:.0%} of the example's work runs in engines"
        sentences.insert(0, f"Part of the model stays in PyTorch ({names}); {share}. The report says why.")
    return sentences
