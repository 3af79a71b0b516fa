"""A private copy of the model, in which engines replace some submodules."""

from __future__ import annotations

import copy
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..._core.arrays import StoredArray
from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._core.calls.spec import BrokenAssumption
from ..._core.program import Part, Program
from ..._core.progress import log
from ..._core.storage.spool import Spool
from ...errors import ExportError, InputError, LoadError, brief
from .dispatch import IN_PYTORCH, BaseDispatcher, DispatchedEngine
from .interception import CALL, intercept
from .memory import dtype_name, to_numpy
from .model_state import owned_tensors, undecorated

# While this holds a list, each call of an engine is added to it.
ENGINE_CALLS: ContextVar[list[tuple[Part, Any, list[torch.Tensor]]] | None] = ContextVar("ENGINE_CALLS", default=None)
_RUN = re.compile(r"(.*)\[(\d+):(\d+)\]")


def private_copy(model: nn.Module, device: torch.device) -> nn.Module:
    memo: dict[int, Any] = {}
    for tensor in owned_tensors(model).values():
        twin = tensor.detach().to(device, copy=True)
        memo[id(tensor)] = nn.Parameter(twin, requires_grad=False) if isinstance(tensor, nn.Parameter) else twin
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise ExportError(
            f"Part of the model must run in PyTorch, but it cannot be copied ({brief(error)}). "
            "Remove what copy.deepcopy refuses, or pass fallback='error'."
        ) from error


def stored_state(model: nn.Module) -> dict[str, StoredArray]:
    spool, state = Spool(), {**dict(model.named_buffers()), **dict(model.named_parameters())}
    return {name: StoredArray.of(to_numpy(tensor), spool) for name, tensor in state.items()}


def run_path(path: str, start: int, stop: int) -> str:
    """The name of several consecutive layers of a Sequential."""
    return f"{path}[{start}:{stop}]"


def submodule(model: nn.Module, path: str) -> nn.Module:
    """For a run of layers, this makes their Sequential call them as one module."""
    match = _RUN.fullmatch(path)
    if match is None:
        return model.get_submodule(path)
    owner: Any = model.get_submodule(match[1])
    start, stop = int(match[2]), int(match[3])
    steps = dict(vars(owner).get("_t2e_steps") or enumerate(owner))
    steps = {index: step for index, step in steps.items() if not start < index < stop}
    steps[start] = run = nn.Sequential(OrderedDict(list(owner._modules.items())[start:stop])).train(False)
    vars(owner).update(_t2e_steps=steps, forward=functools.partial(_run_steps, steps))
    return run  # type: ignore[no-any-return]


def _run_steps(steps: dict[int, nn.Module], input: Any) -> Any:
    for step in steps.values():
        input = step(input)
    return input


class _PartDispatcher(BaseDispatcher[DispatchedEngine]):
    """For a submodule of the private copy. That never changes, so its calls need no check and no lock."""

    def __init__(self, module: nn.Module, part: Part, execute: Callable[..., Any]) -> None:
        super().__init__(part.path)
        self.tracked.append(DispatchedEngine(part.signature, part.graph.engine_spec))
        self._module, self._part, self._execute = module, part, execute

    def __call__(self, own_call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = Call(*args, **kwargs)
        result = self.dispatch(self._module, call, call)
        return own_call(*args, **kwargs) if result is IN_PYTORCH else result

    def _run(
        self, model: nn.Module, engine: DispatchedEngine, tensors: Sequence[torch.Tensor], call: Call, given: Call
    ) -> Any:
        outputs = self._execute(tensors)
        if (calls := ENGINE_CALLS.get()) is not None:
            calls.append((self._part, self._execute, [tensor.clone() for tensor in tensors]))
        return structure.assemble(engine.signature.result, iter(outputs))

    def _on_refusal(self, model: nn.Module, engine: DispatchedEngine, call: Call, refusal: InputError) -> Any:
        if refusal_is_final(refusal):
            raise refusal
        return super()._on_refusal(model, engine, call, refusal)

    def _tell(self, message: str) -> None:
        """The conversion has warned already."""
        log.info("%s", message)


def refusal_is_final(error: Exception) -> bool:
    """A call that passes `max_items` or `max_loop_steps` is an error, and does not run in PyTorch."""
    return isinstance(error, BrokenAssumption) and error.guard is not None and error.guard.kind == "bound"


class HybridModule:
    def __init__(self, model: nn.Module, program: Program, executors: Sequence[Any], device: torch.device) -> None:
        self._model = model
        self._program = program
        on_cpu = program.host.on_cpu if program.host else ()
        self._devices = [torch.device("cpu") if spec.name in on_cpu else device for spec in program.engine_spec.inputs]
        for part, execute in zip(program.parts if program.host else (), executors, strict=False):
            try:
                module = submodule(model, part.path)
            except AttributeError as error:
                raise LoadError(f"model= has no submodule {part.path!r}, so it is not the one converted.") from error
            intercept(module, CALL, _PartDispatcher(module, part, execute))

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        program = self._program
        program.engine_spec.choose_profile(
            program.engine_spec.sizes([t.shape for t in tensors], list(map(dtype_name, tensors)))
        )
        call = program.signature.call(
            [tensor.to(device) for tensor, device in zip(tensors, self._devices, strict=True)]
        )
        with undecorated(), torch.no_grad(), torch.autocast(self._devices[0].type, enabled=False):
            return program.signature.run(self._model, call)
