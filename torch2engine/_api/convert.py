"""The one entry point: a conversion, or a decorator."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

import onnx
from torch.export import ExportedProgram

from .._core.calls.axes import DynamicAxes, Profiles
from .._core.calls.call import collect_calls
from .._core.gpu.builder_config import BuilderConfig
from .._core.options import Options
from .._core.storage.files import PathLike
from .._pipeline.calls import convert_calls, owner_of
from ..errors import InputError
from ..runtime import EngineModule
from .training.decorator import decorated

_Captured = PathLike | onnx.ModelProto | ExportedProgram
_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])


@overload
def convert(model: Callable[..., Any] | _Captured, example: Any, **options: Any) -> EngineModule: ...
@overload
def convert(model: Callable[..., Any], *, samples: Iterable[Any], **options: Any) -> EngineModule: ...
@overload
def convert(model: _Captured, **options: Any) -> EngineModule: ...
@overload
def convert(model: _Decorated, **options: Any) -> _Decorated: ...
@overload
def convert(**options: Any) -> Callable[[_Decorated], _Decorated]: ...
def convert(  # type: ignore[misc]
    model: Any = None,
    example: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    precision: str | None = None,
    fallback: str = "torch",
    dynamic_axes: DynamicAxes | None = None,
    profiles: Profiles | None = None,
    max_loop_steps: int = 1000,
    max_items: int | None = None,
    verify: bool | Callable[[Any, Any], bool] = True,
    tolerance: float | None = None,
    guards: bool = True,
    check_new_shapes: bool = False,
    tune: bool = False,
    cuda_graphs: bool = True,
    refittable: bool | None = None,
    cache: bool | PathLike = True,
    timeout: float | None = None,
    time_budget: float | None = None,
    progress: bool | None = None,
    exporter: str = "auto",
    opset: int | None = None,
    simplify: bool = True,
    device: Any = None,
    backend: str = "auto",
    workspace: int | None = None,
    plugins: Sequence[PathLike] = (),
    builder_config: BuilderConfig | None = None,
) -> Any:
    """Converts a model to a TensorRT engine, checks it against the model, and returns a module that runs it.

        fast = convert(model, example, precision="fp16")  # For the example's shapes.
        fast = convert(model, samples=[typical, largest])  # For a range of shapes.
        output = fast(example)

    The result is an `EngineModule`, which takes the model's own arguments. The model is left as it was. With no GPU,
    calls run on ONNX Runtime, with a warning.

    `convert` is also a decorator, for a module class or a function that returns a module. Such a model trains in
    PyTorch. In eval mode with gradients off, it runs on an engine that follows its weights. `convert(model)`, with no
    example and no samples, does the same for one module, and returns that module.

    Args:
        model: An `nn.Module`, one of its methods, an ONNX file or an `onnx.ModelProto`. It may also be an
            `ExportedProgram`, a TorchScript module, or a file of either. Loading those files can run code.
        example: One call of the model: a tensor, a tuple of arguments, a mapping of keyword arguments, or a `Call`.
            A list counts as one argument.
        samples: More calls, each written like `example`. Use real data: it is what the engine is verified on. Axes and
            Python numbers that differ among the calls become dynamic. Calls that differ in any other way each get an
            engine. For a model that keeps state, they are one stream, in order.
        precision: "fp16", "bf16", "int8", "fp8", "int8+fp16" or "fp8+fp16". Layers that need float32 keep it, and so do
            the inputs and outputs. "fp32" turns TF32 off. By default, the model's own types are used.
        fallback: "torch" leaves in PyTorch the parts that do not convert, and the whole model if its engine is clearly
            slower. "error" raises unless all of it converts, and always uses the engine.

    Shapes:
        dynamic_axes: Names for the axes that vary, by `forward`'s parameters: `{"x": {0: "batch"}}`. A name may be a
            formula of others, such as `"past + 1"`. By default, the axes that differ among the calls are dynamic.
        profiles: Each axis's smallest, typical and largest size: `{"batch": (1, 8, 32)}`, or a list of such mappings.
            By default, an axis reaches up to the largest size in the calls, and down to 1 if the model allows.
        max_loop_steps: The most steps of a loop that stops by itself. A call that needs more raises `InputError`.
        max_items: The limit on sizes that depend on the data, such as the boxes that go into NMS. A call beyond it
            raises `InputError`. By default, it is a few times the size in the samples.

    Checks:
        verify: Whether to compare the engine with the model. A function `(expected, actual) -> bool` replaces the
            built-in comparison.
        tolerance: The relative L2 error allowed for each output. The default depends on the types that compute it:
            1e-3 for float32, 5e-3 for TF32, 1e-2 for float16, 5e-2 for bfloat16, and 0.15 for int8 and fp8.
        guards: Whether the engine tests each call for an index out of range, a float16 overflow, and values far beyond
            the int8 or fp8 range. Such a call gives an `InputError`: see `EngineModule.synchronize`.
        check_new_shapes: Whether to compare the first call at each new shape with the model. That call is slow.

    Speed of the engine:
        tune: Whether to build with and without each optimization pass, and keep the fastest engine. This needs a GPU.
        cuda_graphs: Whether to replay often-used shapes as CUDA graphs.
        refittable: Whether `EngineModule.refit` can give the engine new weights. By default, only for the decorator.

    Time to convert:
        cache: Whether to reuse engines from earlier conversions, or the folder to keep them in.
        timeout: Seconds allowed for each export and each build. By default, a build gets 3600. An export gets 180 if
            `exporter` is "auto", and otherwise has no limit.
        time_budget: Seconds from the start after which nothing more is tried. The first attempt always finishes.
        progress: Whether to show the stage and the time so far. By default, it shows on a terminal and in Jupyter.

    Export to ONNX:
        exporter: "torchscript", "dynamo", or "auto" for the first of them that gives a verified engine.
        opset: The ONNX opset that the graph must have. By default, it starts at 20, or at an ONNX file's own.
        simplify: Whether to run onnxsim on the graph.

    GPU and TensorRT:
        device: The GPU, such as "cuda:1". By default it is the model's, or else the current one.
        backend: "tensorrt" requires a GPU. "onnxruntime" runs on the CPU and builds no engine. "auto" uses the GPU
            if there is one.
        workspace: The most scratch memory that one layer may use, in bytes.
        plugins: Paths of TensorRT plugin libraries. TensorRT-RTX takes none.
        builder_config: A `BuilderConfig`, with settings such as TensorRT's optimization level.

    Raises:
        ExportError: The model cannot be expressed in ONNX.
        BuildError: TensorRT cannot build the graph.
        VerificationError: The engine's results differ from the model's.
        InputError: An argument or option is not allowed.
        LoadError: The model's file cannot be read.
        EnvironmentProblem: A library, driver or GPU is missing, or memory has run out.
    """
    given = locals()
    is_graph = isinstance(model, (str, os.PathLike, onnx.ModelProto, ExportedProgram))
    decorates = example is None and (model is None or (samples is None and not is_graph))
    if decorates and owner_of(model) is not None:
        raise InputError(
            f"To convert the method {model.__name__!r}, pass an example call after it, or samples=[...]. "
            "To convert whatever methods a program calls, use torch2engine.accelerate."
        )
    chosen = {name: given[name] for name in Options.names()}
    options = Options(**{**chosen, "refittable": decorates if refittable is None else refittable})
    if not decorates:
        return convert_calls(model, example, samples, options)
    if model is not None:
        return decorated(model, options, ())
    calls = list(collect_calls(None, samples))
    return lambda target: decorated(target, options, calls)
