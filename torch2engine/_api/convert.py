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
    dynamic_axes: DynamicAxes | None = None,
    profiles: Profiles | None = None,
    opset: int | None = None,
    simplify: bool = True,
    exporter: str = "auto",
    precision: str | None = None,
    fallback: str = "torch",
    verify: bool | Callable[[Any, Any], bool] = True,
    tolerance: float | None = None,
    guards: bool = True,
    check_new_shapes: bool = False,
    backend: str = "auto",
    max_loop_steps: int = 1000,
    max_items: int | None = None,
    refittable: bool | None = None,
    cuda_graphs: bool = True,
    tune: bool = False,
    workspace: int | None = None,
    cache: bool | PathLike = True,
    timeout: float | None = None,
    time_budget: float | None = None,
    device: Any = None,
    progress: bool | None = None,
    plugins: Sequence[PathLike] = (),
    builder_config: BuilderConfig | None = None,
) -> Any:
    """Exports a model to ONNX, builds a TensorRT engine, verifies it, and returns it as an `EngineModule`.

    As a decorator, on a module class or a function that returns a module, or on a module with neither `example` nor
    `samples`, it returns that same trainable model, which converts itself at its first eval call without gradients.

    Args:
        model: An `nn.Module` or one of its methods, which is left unchanged; an `ExportedProgram` or a TorchScript
            module, or a file of either, whose loading can run code; or an ONNX file or `onnx.ModelProto`.
        example: One call: a tensor, a tuple of arguments, a mapping of keyword arguments, or a `Call`.
        samples: More calls. Axes and Python numbers that differ among the calls become dynamic. Calls that differ
            in any other way each get an engine. For a model that keeps state, they are one stream, in order.
        dynamic_axes: Such as `{"x": {0: "batch"}}`, by the names of `forward`'s parameters. A name such as
            `"past + 1"` ties an axis to others.
        profiles: Such as `{"batch": (1, 8, 32)}` for min, opt and max, or a list of those.
        opset: The ONNX opset of the graph.
        simplify: Whether to run onnxsim.
        exporter: "torchscript", "dynamo", or "auto" for the first of them that gives a verified engine.
        precision: "fp16", "bf16", "int8", "fp8", "int8+fp16" or "fp8+fp16"; "fp32" for no TF32; by default the
            model's own types.
        fallback: "torch" leaves in PyTorch what cannot be converted; "error" wants the whole model in one engine.
        verify: Whether to compare with the original, or a function `(expected, actual) -> bool` that does.
        tolerance: The relative L2 error allowed for each output.
        guards: Whether each call is tested for an index out of range, a float16 overflow, and gross clipping.
        check_new_shapes: Whether the first call at each new shape is compared with the original.
        backend: "tensorrt", "onnxruntime", or "auto" for TensorRT where there is a GPU.
        max_loop_steps: The bound on a loop that stops by itself.
        max_items: The bound on sizes that depend on the data.
        refittable: Whether `refit` can give the engine new weights. By default, only for a decorator.
        cuda_graphs: Whether to replay often-used shapes as CUDA graphs.
        tune: Whether to time each optimization pass on this GPU, and keep the best choice.
        workspace: The most scratch memory that one layer may use, in bytes.
        cache: Whether to reuse engines from earlier conversions, or the folder to keep them in.
        timeout: Seconds allowed for each export and each build.
        time_budget: Seconds from the start after which no retry, fallback or diagnosis goes on. The first attempt
            always finishes.
        device: The GPU. By default the model's, else the current one.
        progress: Whether to show the stage, the attempt and the time so far. By default, on a terminal and in Jupyter.
        plugins: Paths of TensorRT plugin libraries.
        builder_config: Settings for TensorRT's builder, such as its optimization level.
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
