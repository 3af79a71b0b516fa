"""From a saved file to a module."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from ._archive import load_program
from ._calls import structure
from ._calls.signature import Signature
from ._devices import execution_device
from ._execution.torch_memory import TORCH_DTYPES, from_numpy, is_tensor
from ._exporters.borrowing import borrowed, owned_tensors
from ._fallback.hosting import private_copy
from ._files import PathLike
from ._options import Options
from ._program import Host, Part, Program
from ._verify.probes import made_up_call
from .errors import BuildError, ConversionWarning, InputError, LoadError, brief
from .runtime import EngineModule, Executor, executor_for, on_arrays, torch_device


def load(
    path: PathLike,
    *,
    model: nn.Module | None = None,
    device: Any = None,
    backend: str = "auto",
    plugins: Sequence[PathLike] = (),
) -> EngineModule:
    """Opens a file that `EngineModule.save` wrote. A plan is executable code: load only files that you trust.

    Args:
        path: The file.
        model: Supplies the classes of the outputs, and the code of parts that stayed in PyTorch. Not the weights.
        device: The GPU. By default the current one.
        backend: "tensorrt", "onnxruntime", or "auto" for TensorRT where there is a GPU.
        plugins: Paths of the TensorRT plugin libraries that the engine was built with.
    """
    options = Options(backend=backend, plugins=plugins)
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(f"model must be the nn.Module that was converted, not {model!r:.80}.")
    known: dict[str, Any] = {structure.class_name(cls): cls for cls in _pytree.SUPPORTED_NODES if isinstance(cls, type)}
    known.update({repr(dtype): dtype for dtype in TORCH_DTYPES.values()})
    program = load_program(path, known)
    gpu = execution_device(backend, device)
    if program.host is not None and model is None:
        raise LoadError(f"Part of {path} runs in PyTorch, and a file holds no code. Pass load(path, model=the_model).")
    if model is not None:
        program = _with_classes(program, model, known)
    started = [_start(part, gpu, program.cuda_graphs, options) for part in program.parts]
    if rebuilt := next((reason for _, _, reason in started if reason), None):
        warnings.warn(f"{rebuilt} It was rebuilt from the graph in {path}; save it to keep that.", ConversionWarning, 2)
    if gpu is None and backend == "auto":
        warnings.warn("No GPU was found, so calls run the graph on ONNX Runtime's CPU provider.", ConversionWarning, 2)
    host = _restored(model, program.host, torch_device(gpu)) if program.host and model is not None else None
    parts = [part for part, _, _ in started]
    return EngineModule(replace(program, parts=parts), [executor for _, executor, _ in started], gpu, host)


def _start(part: Part, gpu: int | None, cuda_graphs: bool, options: Options) -> tuple[Part, Executor, str | None]:
    """The part, what runs it, and why it had to be rebuilt, if it had."""
    reason = "The file holds no plan for an installed TensorRT."
    if gpu is None or (part.engine is not None and part.engine.flavour.installed):
        try:
            return part, executor_for(part, gpu, cuda_graphs, options.plugin_paths), None
        except LoadError as error:
            reason = f"{error}."
    from ._rebuild import check_reference, rebuild  # Only now is the builder needed.

    try:
        part = rebuild(part, gpu, options)
    except BuildError as error:
        raise LoadError(f"{reason} Rebuilding it failed too: {error.summary}", error.blockers) from error
    executor = executor_for(part, gpu, cuda_graphs, options.plugin_paths)
    checked = check_reference(part, on_arrays(executor))
    return part, executor, reason + ("" if checked else " The new engine could not be checked against stored outputs.")


def _with_classes(program: Program, model: nn.Module, known: dict[str, Any]) -> Program:
    """Runs the model once, if the file names classes that are not at hand, and takes them from what it gives."""
    signatures = [program.signature, *(part.signature for part in program.parts)]
    trees = [tree for signature in signatures for tree in signature.result.walk()]
    if not any((tree.class_name and tree.cls is None) or isinstance(tree.value, structure.Text) for tree in trees):
        return program
    contract = program.contract
    reference = program.parts[0].reference if program.host is None else None
    sizes = {axis: opt for axis, (_, opt, _) in contract.profiles[0].items()}
    arrays = [stored.read() for stored in reference.inputs] if reference else made_up_call(contract, sizes)
    home = next((tensor.device for tensor in owned_tensors(model).values()), torch.device("cpu"))
    call = program.signature.call([from_numpy(array).to(home) for array in arrays])

    def learn(_module: nn.Module, _args: Any, result: Any) -> None:
        for tree in structure.describe(result, "", is_tensor).walk():
            known.update({tree.class_name: tree.cls} if tree.cls else {repr(tree.value): tree.value})

    with borrowed(model):
        for module in model.modules():
            module.register_forward_hook(learn)  # Borrowing takes the hooks off again.
        try:
            model(*call.args, **call.kwargs)
        except Exception as error:
            raise LoadError(
                f"model= does not take the saved call, so it is not the one converted: {brief(error)}"
            ) from error

    def completed(signature: Signature) -> Signature:
        return Signature.from_json(signature.to_json(), known)

    parts = [replace(part, signature=completed(part.signature)) for part in program.parts]
    host = program.host and replace(program.host, signature=completed(program.host.signature))
    return replace(program, parts=parts, host=host)


def _restored(model: nn.Module, host: Host, device: torch.device) -> nn.Module:
    """A copy of the model with the file's weights."""
    with borrowed(model):
        twin = private_copy(model, device)
    tensors = {**dict(twin.named_buffers()), **dict(twin.named_parameters())}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    saved = {name: stored.shape for name, stored in host.state.items()}
    if odd := sorted(name for name in {*shapes, *saved} if shapes.get(name) != saved.get(name)):
        raise LoadError(
            f"model= is not the architecture that was saved: its {odd[0]!r} has shape {shapes.get(odd[0])}, "
            f"and the file's has {saved.get(odd[0])}."
        )
    for name, tensor in tensors.items():
        tensor.data = from_numpy(host.state[name].read()).to(device)
    return twin
