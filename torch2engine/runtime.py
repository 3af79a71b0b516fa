"""Step three: a callable module around the engine."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from ._archive import save_program
from ._arrays import Array
from ._calls import structure
from ._calls.contract import BrokenAssumption
from ._engine import Engine
from ._execution.on_onnxruntime import OnnxRuntimeExecutor
from ._execution.on_tensorrt import TensorRTExecutor
from ._execution.torch_memory import TorchMemory, from_numpy, is_tensor, to_numpy
from ._fallback.hosting import HostedModel
from ._files import PathLike
from ._program import Part, Program
from ._report import Report
from .errors import InputError

__all__ = ["EngineModule"]

Executor = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


def torch_device(gpu: int | None) -> torch.device:
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def executor_for(part: Part, gpu: int | None, cuda_graphs: bool, plugins: tuple[str, ...]) -> Executor:
    memory = TorchMemory(torch_device(gpu))
    if gpu is None:
        return OnnxRuntimeExecutor(part.graph, memory)
    assert part.engine is not None
    torch.cuda.init()
    return TensorRTExecutor(part.engine, memory, gpu, cuda_graphs, plugins)


def on_arrays(executor: Executor) -> Callable[[Sequence[Array]], list[Array]]:
    return lambda arrays: [to_numpy(tensor) for tensor in executor([from_numpy(array) for array in arrays])]


class EngineModule(nn.Module):
    """A converted model, for inference. `convert` and `load` make it.

    It takes the model's own arguments, and gives outputs of the same structure and dtypes, on `device`.
    """

    def __init__(
        self, program: Program, executors: Sequence[Executor], gpu: int | None, model: nn.Module | None = None
    ) -> None:
        """`model` is a private copy of the original. It runs what stayed in PyTorch, and other branches."""
        super().__init__()
        self.training = False
        self.device = torch_device(gpu)
        self._program = program
        self._signature = program.signature
        self._execute = executors[0]
        self._hosted = None if model is None else HostedModel(model, program, executors, self.device)

    @property
    def backend(self) -> str:
        """What executes calls: "tensorrt" or "onnxruntime"."""
        return "tensorrt" if self.device.type == "cuda" else "onnxruntime"

    @property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(part.engine for part in self._program.parts if part.engine is not None)

    @property
    def report(self) -> Report:
        return self._program.report

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        if signature.takes_feeds:
            feeds = signature.flatten(args, kwargs, lambda value: isinstance(value, (torch.Tensor, np.ndarray)))
            tensors: Sequence[torch.Tensor] = [feed if is_tensor(feed) else from_numpy(feed) for feed in feeds]
        else:
            tensors = signature.flatten(args, kwargs, is_tensor)
        if torch.is_grad_enabled():
            for name, tensor in zip(signature.tensor_names, tensors, strict=True):
                if tensor.requires_grad:
                    raise InputError(
                        f"{name!r} requires gradients, but an engine gives none. Use torch.no_grad(), or .detach()."
                    )
        if self._program.host is None:
            try:
                return structure.assemble(signature.result, iter(self._execute(tensors)))
            except BrokenAssumption as broken:
                if self._hosted is None or broken.check is None or broken.check.kind == "bound":
                    raise
        assert self._hosted is not None
        return self._hosted(tensors)

    def save(self, path: PathLike) -> None:
        """Writes one file, for `torch2engine.load`. An earlier file there stays whole until the new one is."""
        save_program(self._program, path)

    def train(self, mode: bool = True) -> EngineModule:
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> EngineModule:
        """`.to()`, `.half()` and their kin come here, from a parent module too."""
        contract = self._program.contract
        kinds = {getattr(torch, spec.dtype) for spec in (*contract.inputs, *contract.outputs)}
        for before in (torch.empty(0, dtype=kind, device=self.device) for kind in kinds):
            after = fn(before)
            if after.dtype != before.dtype:
                raise InputError(
                    f"An engine's types are fixed, so it cannot be cast from {before.dtype} to {after.dtype}. "
                    "Cast the model, and convert it again."
                )
            if after.device != before.device:
                raise InputError(
                    f"This engine is on {self.device}, and cannot move to {after.device}. "
                    "Save it, and load it with device= or backend=."
                )
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> EngineModule:
        """Engines never change and are safe to share, so only the module's own state is copied."""
        memo[id(self)] = twin = type(self).__new__(type(self))
        memo.update({id(shared): shared for shared in (self._program, self._signature, self._execute, self._hosted)})
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise InputError("An EngineModule cannot be pickled. Use its save(path), and torch2engine.load(path).")

    def extra_repr(self) -> str:
        return f"{'; '.join(map(str, self._program.contract.inputs))}, backend={self.backend}, device={self.device}"
