"""Calling a PyTorch module so that the call cannot change it, its inputs, or the state of CUDA."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._core.arrays import Array
from .._core.calls.call import Call
from .._core.calls.signature import Signature
from .._runtime.pytorch.memory import from_numpy, is_tensor
from .._runtime.pytorch.model_state import ModelChangesStateError, WriteGuard, owned_tensors, storage_of
from .._runtime.pytorch.randomness import PrivateRandomness
from .._runtime.pytorch.snapshot import Snapshot
from ..errors import brief
from .reference import ReferenceFailedError
from .watching import IndexGuard


class ChangesArgumentsError(ModelChangesStateError):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(
            f"The model changes the contents of its argument {names[0]!r}, in a way that an engine cannot reproduce. "
            "Pass it tensors, and return the new ones."
        )
        self.names = tuple(names)


class ModelRunner:
    """`devices` has the device of each input tensor. The caller holds `preserve_state` for the model."""

    def __init__(
        self, model: nn.Module, signature: Signature, devices: Sequence[torch.device], is_copy: bool = False
    ) -> None:
        self.model, self.devices = model, devices
        self._signature, self._is_copy = signature, is_copy
        self._state = {f"its tensor {name!r}": tensor for name, tensor in owned_tensors(model).items()}
        self._snapshot = Snapshot(model)
        self.drew_random_numbers = False  # In the last call.
        self.writing_call: Sequence[Array] | None = None  # The first call that set an attribute on the model.
        self.device = home_of(model) or next((each for each in devices if each.type == "cuda"), torch.device("cpu"))

    def tensors(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        return [from_numpy(array).to(device) for array, device in zip(arrays, self.devices, strict=True)]

    def restore(self) -> None:
        """Takes off the model whatever calls, or the caller, have set on it."""
        self._snapshot.restore()

    def call(
        self, arrays: Sequence[Array], watch: Any = None, rearrange: Callable[[Any], Any] = lambda value: value
    ) -> Any:
        """The model's result. `watch` is a context manager to run it in, and `rearrange` changes each argument."""
        tensors, names = self.tensors(arrays), self._signature.tensor_names
        inputs = {f"its input {name!r}": tensor for name, tensor in zip(names, tensors, strict=True)}
        call = self._signature.call(tensors)
        randomness = PrivateRandomness()
        try:
            with (
                _without_tf32() if self.device.type == "cuda" else contextlib.nullcontext(),
                randomness,
                WriteGuard({**self._state, **inputs}),
                IndexGuard(known_only=self._is_copy),
                watch or contextlib.nullcontext(),
            ):
                given = Call(*map(rearrange, call.args), **{k: rearrange(v) for k, v in call.kwargs.items()})
                result = self._signature.run(self.model, given)
        except ModelChangesStateError as error:
            for name, tensor in zip(names, tensors, strict=True) if error.written is not None else ():
                if name in self._signature.arguments and storage_of(tensor) == storage_of(error.written):
                    error.argument = name
            raise
        except Exception as error:
            raise ReferenceFailedError(brief(error)) from error
        self.drew_random_numbers = randomness.drew
        if self.writing_call is None and self._snapshot.changed():
            self.writing_call = arrays
        changed = self._signature.changed_by(call, tensors, is_tensor)
        if set(changed) - set(self._signature.changes):
            raise ChangesArgumentsError(changed)
        return result


def home_of(model: nn.Module) -> torch.device | None:
    """The GPU that the model is on, if any."""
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
