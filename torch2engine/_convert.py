"""The whole job."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx
from torch import nn

from ._builder.choice import choose_flavour
from ._calls.axes import DynamicAxes, Profiles
from ._clock import Clock
from ._devices import execution_device
from ._fallback.hosting import private_copy
from ._fallback.partition import convert_in_parts
from ._files import PathLike
from ._options import Options
from ._program import Program
from ._source import Source, described
from ._tensorrt import RTX
from ._whole import Target, convert_whole
from .errors import BuildError, ConversionWarning, ExportError, VerificationError
from .runtime import EngineModule, torch_device


def convert(
    model: nn.Module | PathLike | onnx.ModelProto,
    example: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    profiles: Profiles | None = None,
    opset: int | None = None,
    simplify: bool = True,
    exporter: str = "auto",
    fallback: str = "torch",
    verify: bool | Callable[[Any, Any], bool] = True,
    tolerance: float | None = None,
    backend: str = "auto",
    max_loop_steps: int = 1000,
    max_items: int | None = None,
    cuda_graphs: bool = True,
    workspace: int | None = None,
    timeout: float | None = None,
    device: Any = None,
    progress: bool | None = None,
    plugins: Sequence[PathLike] = (),
) -> EngineModule:
    """Exports a model to ONNX, builds a TensorRT engine, verifies it, and returns it as a module.

    Args:
        model: An `nn.Module`, which is left unchanged; or an ONNX file's path or `onnx.ModelProto`.
        example: One call: a tensor, a tuple of arguments, a mapping of keyword arguments, or a `Call`.
        samples: More calls. Axes whose sizes differ among the calls become dynamic.
        dynamic_axes: Such as `{"x": {0: "batch"}}`, by the names of `forward`'s parameters.
        profiles: Such as `{"batch": (1, 8, 32)}` for min, opt and max, or a list of those.
        opset: The ONNX opset of the graph.
        simplify: Whether to run onnxsim.
        exporter: "torchscript", "dynamo", or "auto" for the first of them that gives a verified engine.
        fallback: "torch" leaves in PyTorch what cannot be converted; "error" wants the whole model in one engine.
        verify: Whether to compare with the original, or a function `(expected, actual) -> bool` that does.
        tolerance: The relative L2 error allowed for each output.
        backend: "tensorrt", "onnxruntime", or "auto" for TensorRT where there is a GPU.
        max_loop_steps: The bound on a loop that stops by itself.
        max_items: The bound on sizes that depend on the data.
        cuda_graphs: Whether to replay often-used shapes as CUDA graphs.
        workspace: The most scratch memory that one layer may use, in bytes.
        timeout: Seconds allowed for each export and each build.
        device: The GPU. By default the model's, else the current one.
        progress: Whether to show a progress bar. By default, on a terminal.
        plugins: Paths of TensorRT plugin libraries.
    """
    given = locals()
    options = Options(**{name: given[name] for name in Options.__dataclass_fields__})
    with described(model, example, samples, options) as source:
        gpu = execution_device(backend, device, source.device)
        target = Target(gpu, None if backend == "onnxruntime" else choose_flavour(gpu))
        try:
            module = _in_one_engine(source, target, options)
        except (ExportError, BuildError, VerificationError) as error:
            if fallback == "error" or source.model is None:
                raise
            module = convert_in_parts(source, target, options, error)
    if warning := _warning(module, target, backend):
        warnings.warn(warning, ConversionWarning, stacklevel=2)
    return module


def _in_one_engine(source: Source, target: Target, options: Options) -> EngineModule:
    clock = Clock()
    whole = convert_whole(source, target, options, clock)
    report, standby = replace(whole.report, seconds=clock.seconds), None
    branches = any(check.kind != "bound" and check.on_data for check in whole.part.graph.contract.checks)
    if branches and options.fallback == "torch" and source.model is not None:
        standby = private_copy(source.model, torch_device(target.gpu))
        report = replace(report, notes=[*report.notes, "A call whose data takes another branch runs in PyTorch."])
    return EngineModule(Program([whole.part], report, options.cuda_graphs), [whole.executor], target.gpu, standby)


def _warning(module: EngineModule, target: Target, backend: str) -> str:
    sentences = []
    if left := module.report.left_in_torch:
        names = ", ".join(dict.fromkeys(repr(part["submodule"]) if part["submodule"] else "forward" for part in left))
        share = f"{module.report.engine_share:.0%} of the example's work runs in engines"
        sentences.append(f"Part of the model stays in PyTorch ({names}); {share}. The report says why.")
    if target.gpu is None and backend == "auto":
        sentences.append("No GPU was found, so calls run the graph on ONNX Runtime's CPU provider.")
        built = "The TensorRT engine was built, and save() stores it for a GPU."
        sentences.append(built if target.flavour else f"To build the engine here all the same, run: {RTX.install_hint}")
    return " ".join(sentences)
