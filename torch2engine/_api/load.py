"""From a saved file to a module."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from .._core.calls import structure
from .._core.calls.probes import synthetic_call
from .._core.calls.signature import Signature
from .._core.gpu.devices import execution_device
from .._core.options import Options
from .._core.program import Basis, Host, Program
from .._core.storage.files import PathLike
from .._pipeline.kinds_module import KindsModule
from .._pipeline.loading import Starter, read_program, with_imported_classes
from .._runtime.pytorch.executors import executor_for, on_arrays, torch_device
from .._runtime.pytorch.hybrid import private_copy
from .._runtime.pytorch.memory import TORCH_DTYPES, from_numpy, is_tensor
from .._runtime.pytorch.model_state import owned_tensors, preserve_state
from .._runtime.pytorch.view import view_of_method
from ..errors import InputError, LoadError, brief
from ..runtime import EngineModule


def load(
    path: PathLike,
    *,
    model: Any = None,
    device: Any = None,
    backend: str = "auto",
    plugins: Sequence[PathLike] = (),
    cache: bool | PathLike = True,
    check_new_shapes: bool = False,
) -> Any:
    """Loads a saved model, and returns an `EngineModule`.

        fast = load("model.t2e")

    A file holds executable GPU code, so load only files that you trust. If its engine was built for another GPU or
    TensorRT, it is rebuilt from the graph in the file, checked and cached, with a warning.

    For a file from `accelerate`, it installs the engines in `model`, and returns `Engines`.

    Args:
        path: A .t2e file, or a raw TensorRT plan such as trtexec writes.
        model: The original model. It is required if parts of it stayed in PyTorch, and it also supplies the classes of
            the outputs. The weights come from the file. For a file from `accelerate`, this is the target, which must
            have the same layers and weights as before.
        device: The GPU, such as "cuda:1". By default it is the current one.
        backend: "tensorrt" requires a GPU, "onnxruntime" runs on the CPU, and "auto" uses the GPU if there is one.
        plugins: Paths of the TensorRT plugin libraries that the engine was built with.
        cache: Whether to keep an engine that had to be rebuilt for this machine, or the folder to keep it in.
        check_new_shapes: Whether to compare the first call at each new shape with `model`, or else with the graph.

    Raises:
        LoadError: The file is missing, damaged or too new, or does not fit `model` or this machine.
    """
    options = Options(
        backend=backend,
        device=device,
        plugins=plugins,
        cache=cache,
        check_new_shapes=check_new_shapes,
        fallback="torch",
    )
    return load_module(path, model, options, {}, is_view=False)


def load_module(path: PathLike, model: Any, options: Options, known: dict[str, Any], is_view: bool = True) -> Any:
    """`known` has more classes and values that the file may name. With `is_view`, `model` is the method converted."""
    known = {**known, **{repr(dtype): dtype for dtype in TORCH_DTYPES.values()}}
    known.update({structure.class_name(cls): cls for cls in _pytree.SUPPORTED_NODES if isinstance(cls, type)})
    gpu = execution_device(options.backend, options.device)
    whole = read_program(path, known, gpu, options.plugin_paths)
    start = functools.partial(executor_for, gpu=gpu, cuda_graphs=whole.cuda_graphs, plugins=options.plugin_paths)
    starter = Starter(path, gpu, options, start, lambda executor, arrays: on_arrays(executor)(arrays))

    def module_of(program: Program, model: nn.Module | None = None) -> EngineModule:
        if program.host is not None and model is None:
            raise LoadError(
                f"Part of {path} runs in PyTorch, and a file holds no code. Pass load(path, model=the_model)."
            )
        if options.check_new_shapes and model is None and any(part.graph.lacks_graph for part in program.parts):
            raise InputError(f"{path} has no graph for check_new_shapes to compare with. Pass model= too.")
        if model is not None and not program.signature.takes_feeds:
            program = _with_classes(program, model, known)
        program, executors = starter.start_all(program, lambda part: on_arrays(start(part)))
        host = _restored(model, program.host, torch_device(gpu)) if program.host and model is not None else None
        module = EngineModule(program, executors, gpu, host)
        module._basis = Basis(on_cpu=program.host.on_cpu if program.host else (), plugins=options.plugin_paths)
        if options.check_new_shapes:
            original = None if model is None else _restored(model, program.host, module.device)
            module._check_new_shapes(options, original, module._basis.on_cpu)
        return module

    if whole.target is not None:
        from .programs.loading import install  # It brings in the exporters.

        loaded: Any = install(path, whole, model, known, module_of)
    else:
        owner = None if is_view else _owner(path, whole, model)
        if whole.state is None:
            kinds = [module_of(each, model if is_view else owner) for each in whole.kinds]
        else:  # The model itself takes no state as an argument, so it cannot be run on these calls.
            kinds = [
                module_of(with_imported_classes(each, known) if owner is not None else each) for each in whole.kinds
            ]
        loaded = kinds[0] if len(kinds) == 1 and whole.state is None else KindsModule(kinds, whole.state)
    starter.warn()
    return loaded


def _owner(path: PathLike, whole: Program, model: Any) -> nn.Module | None:
    """The module, or the method of it, that was converted."""
    model = getattr(model, "__self__", model)
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(f"model must be the nn.Module that was converted, not {model!r:.80}.")
    if model is None or whole.site is None:
        return model
    if not callable(getattr(model, whole.site[1], None)):
        raise LoadError(f"model= has no method {whole.site[1]!r}, so it is not the one that {path} was made from.")
    return view_of_method(model, whole.site[1])


def _with_classes(program: Program, model: nn.Module, known: dict[str, Any]) -> Program:
    """Finds the output classes that the file names but that are unknown here, by running the model once."""
    signatures = [program.signature, *(part.signature for part in program.parts)]
    trees = [tree for signature in signatures for tree in signature.result.walk()]
    if not any((tree.class_name and tree.cls is None) or isinstance(tree.value, structure.Text) for tree in trees):
        return program
    engine_spec = program.engine_spec
    test_case = program.parts[0].test_case if program.host is None else None
    sizes = {axis: opt for axis, (_, opt, _) in engine_spec.profiles[0].items()}
    arrays = [stored.read() for stored in test_case.inputs] if test_case else synthetic_call(engine_spec, sizes)
    home = next((tensor.device for tensor in owned_tensors(model).values()), torch.device("cpu"))
    call = program.signature.call([from_numpy(array).to(home) for array in arrays])

    def learn(_module: nn.Module, _args: Any, result: Any) -> None:
        for tree in structure.describe(result, "", is_tensor).walk():
            known.update({tree.class_name: tree.cls} if tree.cls else {repr(tree.value): tree.value})

    with preserve_state(model):
        for module in model.modules():
            module.register_forward_hook(learn)  # preserve_state removes the hooks again.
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


def _restored(model: nn.Module, host: Host | None, device: torch.device) -> nn.Module:
    """A copy of the model, with the file's weights if the file has a `host`."""
    with preserve_state(model):
        twin = private_copy(model, device)
    if host is None:
        return twin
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
