"""A PyTorch module as the original. The caller has it borrowed."""

from __future__ import annotations

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._core.arrays import DTYPES, Array, Calls
from .._core.calls import structure
from .._core.calls.call import Call, list_hint
from .._core.calls.signature import Signature
from .._core.calls.spec import EngineSpec, TensorSpec
from .._core.calls.stored import StoredCalls
from .._core.comparison import compare_arrays
from .._runtime.pytorch.memory import dtype_name, from_numpy, is_tensor, to_numpy
from .._runtime.pytorch.model_state import ModelChangesStateError, Snapshot, WriteGuard, owned_tensors
from ..errors import ExportError, InputError, brief
from .reference import ReferenceFailedError
from .ties import Ties
from .watching import IndexGuard, TieWatch


class TorchReference:
    """`calls` has the tensors of each call, on the host."""

    name = "PyTorch"

    def __init__(
        self, model: nn.Module, signature: Signature, inputs: Sequence[TensorSpec], devices: Sequence[torch.device]
    ) -> None:
        self.model, self.signature, self.inputs = model, signature, inputs
        self.calls: Calls = ()
        self.is_random = False
        self._state = {f"its tensor {name!r}": tensor for name, tensor in owned_tensors(model).items()}
        self._snapshot = Snapshot(model)
        home = _home(model)
        moved = home is not None and not any(device.type == "cuda" for device in devices)
        self._devices = [home] * len(devices) if moved else devices
        self.device = home or next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
        self.on_gpu = self.device.type == "cuda"
        apart = zip(inputs, devices, strict=True)
        self.inputs_on_cpu = tuple(s.name for s, device in apart if self.on_gpu and not moved and device.type == "cpu")

    @classmethod
    def of(cls, model: nn.Module, example: Call, samples: Iterable[Call]) -> TorchReference:
        """Runs the example to learn the result's structure."""
        signature = Signature.of(model.forward, example, is_tensor)
        tensors = signature.flatten(example.args, example.kwargs, is_tensor)
        if not tensors:
            raise InputError("The example holds no torch tensor. Pass the model's inputs as tensors.")
        self = cls(model, signature, _specs(signature.tensor_names, tensors, InputError), [t.device for t in tensors])
        numbered = enumerate(itertools.chain([example], samples), 1)
        self.calls = StoredCalls(list(map(to_numpy, self._flatten(call, number))) for number, call in numbered)
        try:
            self._learn_result()
            self._learn_whether_order_matters()
        except ReferenceFailedError as error:
            raise InputError(f"The model itself fails on the example: {error}.{list_hint(example)}") from error
        return self

    @classmethod
    def like(
        cls, model: nn.Module, signature: Signature, engine_spec: EngineSpec, on_cpu: Container[str], is_random: bool
    ) -> TorchReference:
        """For a model whose calls and results are known from its conversion."""
        cpu = torch.device("cpu")
        devices = [cpu if spec.name in on_cpu else _home(model) or cpu for spec in engine_spec.inputs]
        self = cls(model, signature, engine_spec.inputs, devices)
        self.is_random = is_random
        return self

    def _flatten(self, call: Call, number: int) -> Sequence[torch.Tensor]:
        try:
            tensors = self.signature.flatten(call.args, call.kwargs, is_tensor)
        except InputError as error:
            raise InputError(
                f"Call {number} differs from the example: {error} Only tensors may vary between calls.{list_hint(call)}"
            ) from None
        _specs(self.signature.tensor_names, tensors, InputError)
        return tensors

    def _learn_result(self) -> None:
        buffers = {name: value for name, value in self.model.state_dict(keep_vars=True).items() if is_tensor(value)}
        before = self._random_state()
        first = self._call(self.calls[0])
        self.is_random = not all(map(torch.equal, before, self._random_state()))
        for name, now in self.model.state_dict(keep_vars=True).items():
            if name in buffers and now is not buffers[name] and not torch.equal(now, buffers[name]):
                raise ModelChangesStateError(
                    f"The model replaces its tensor {name!r} as it runs, which an engine cannot reproduce. "
                    "Pass state in as an argument and return the new state."
                )
        self.signature = replace(self.signature, result=structure.describe(first, "output", is_tensor))
        tensors = structure.flatten(self.signature.result, first, is_tensor)
        if not tensors:
            raise ExportError(
                f"The model returns no tensor, but {type(first).__name__}. An engine can only give tensors."
            )
        taken = set(self.signature.tensor_names)
        names = [name + ".result" * (name in taken) for name in self.signature.result.tensor_names]
        self.outputs = _specs(names, tensors, ExportError)
        once = [to_numpy(tensor).copy() for tensor in tensors]
        again = self.run(self.calls[0])
        for spec, a, b in zip(self.outputs, once, again, strict=True):
            # A GPU's atomic additions make small differences.
            if not self.is_random and compare_arrays(a, b, 5e-2 if self.on_gpu else 1e-5, outliers=False).problem:
                raise ModelChangesStateError(
                    f"The model gives another {spec.name!r} when called twice with the example, so it keeps state or "
                    "draws random numbers outside torch. Pass state in as an argument, and draw with torch."
                )

    def _learn_whether_order_matters(self) -> None:
        """A model that goes through a mapping's values gives another result for another order of its keys."""
        arguments = self.signature.arguments
        if not any(tree.kind == "mapping" and len(tree.keys) > 1 for top in arguments.values() for tree in top.walk()):
            return
        try:
            flipped = self._arrays(self._call(self.calls[0], rearrange=_reversed_mappings))
            pairs = zip(self.run(self.calls[0]), flipped, strict=True)
            matters = any(compare_arrays(a, b, 1e-3).problem for a, b in pairs)
        except (ReferenceFailedError, ExportError):
            matters = True
        if matters:
            self.signature = replace(
                self.signature, arguments={n: structure.with_order(t) for n, t in arguments.items()}
            )

    def _random_state(self) -> list[torch.Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(self.device)] if self.on_gpu else [])]

    def tensors(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        return [from_numpy(array).to(device) for array, device in zip(arrays, self._devices, strict=True)]

    def _call(self, arrays: Sequence[Array], watch: Any = None, rearrange: Any = lambda value: value) -> Any:
        tensors = self.tensors(arrays)
        inputs = {f"its input {spec.name!r}": tensor for spec, tensor in zip(self.inputs, tensors, strict=True)}
        call, exact = self.signature.call(tensors), _without_tf32() if self.on_gpu else contextlib.nullcontext()
        try:
            with exact, WriteGuard({**self._state, **inputs}), IndexGuard(), watch or contextlib.nullcontext():
                result = self.model(
                    *map(rearrange, call.args), **{name: rearrange(v) for name, v in call.kwargs.items()}
                )
        except ModelChangesStateError:
            raise
        except Exception as error:
            raise ReferenceFailedError(brief(error)) from error
        try:
            after = zip(self.inputs, tensors, self.signature.flatten(call.args, call.kwargs, is_tensor), strict=True)
            changed = any(a is not b and not self._is_same_part(spec.name, a, b) for spec, a, b in after)
        except InputError:
            changed = True
        if changed:
            raise ModelChangesStateError(
                "The model changes a list, mapping, object or complex tensor among its arguments, which an engine "
                "cannot reproduce. Pass it tensors, and return the new ones."
            )
        return result

    def _is_same_part(self, name: str, before: torch.Tensor, after: torch.Tensor) -> bool:
        """The parts of a complex tensor are new objects each time."""
        return name in self.signature.complex_parts and torch.equal(before.nan_to_num(), after.nan_to_num())

    def _arrays(self, result: Any) -> list[Array]:
        try:
            tensors = structure.flatten(self.signature.result, result, is_tensor)
        except InputError as error:
            raise ExportError(
                f"The model's result changes in more than its tensors from call to call: {error} "
                "Return a tensor in place of each Python number, and stack lists whose length varies."
            ) from None
        return [to_numpy(tensor) for tensor in tensors]

    def restore(self) -> None:
        self._snapshot.restore()

    def call_once(self, arrays: Sequence[Array], watch: Any = None) -> Any:
        """The model's result. Whatever the call, or the caller beforehand, set on the model is taken off again."""
        try:
            return self._call(arrays, watch)
        finally:
            self.restore()

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return self._arrays(self.call_once(arrays))

    def ties(self, arrays: Sequence[Array], tolerance: float) -> Ties:
        ties = Ties(tolerance)
        self.call_once(arrays, TieWatch(ties))
        return ties

    def submodule_outputs(self, arrays: Sequence[Array]) -> list[tuple[str, Array]]:
        found: list[tuple[str, Array]] = []
        for path, module in self.model.named_modules():

            def record(_module: nn.Module, args: Any, result: Any, path: str = path) -> None:
                tensors = [leaf for leaf in tree_leaves(result) if is_tensor(leaf) and dtype_name(leaf) in DTYPES]
                given = set(map(id, tree_leaves(args)))  # What it only passes on, none of its nodes computes.
                own = [tensor for tensor in tensors if id(tensor) not in given] or tensors[-1:]
                if own and not own[0].is_nested:
                    found.append((path, np.array(to_numpy(own[0]))))

            module.register_forward_hook(record)  # `run` takes the hooks off again.
        self.run(arrays)
        return found


def _home(model: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in owned_tensors(model).values() if tensor.is_cuda), None)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """A reference must be more exact than what is measured against it."""
    backends: Any = torch.backends
    switches = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    before = [switch.fp32_precision for switch in switches]
    try:  # torch has two sets of switches, and refuses to read the older where they disagree.
        older = backends.cudnn.allow_tf32
    except RuntimeError:
        older = True
    backends.cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = older
        for switch, setting in zip(switches, before, strict=True):
            switch.fp32_precision = setting


def _reversed_mappings(value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _reversed_mappings(value[key])) for key in reversed(value))
    return type(value)(map(_reversed_mappings, value)) if type(value) in (list, tuple) else value


def _specs(names: Sequence[str], tensors: Sequence[torch.Tensor], error: type[Exception]) -> tuple[TensorSpec, ...]:
    for name, tensor in zip(names, tensors, strict=True):
        if dtype_name(tensor) not in DTYPES:
            raise error(f"{name!r} has dtype {dtype_name(tensor)}, but engines take and give only {DTYPES}.")
    return tuple(TensorSpec(name, dtype_name(t), tuple(t.shape)) for name, t in zip(names, tensors, strict=True))
