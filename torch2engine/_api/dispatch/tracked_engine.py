"""One engine that follows a model's weights, and notices when anything else changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._core.calls.signature import Signature
from ..._core.options import Options
from ..._core.progress import log
from ..._pipeline.constants import exports_the_same
from ..._runtime.pytorch.calls import autocast_state, input_tensors
from ..._runtime.pytorch.dispatch import DispatchedEngine
from ..._runtime.pytorch.memory import dtype_name, is_tensor
from ..._runtime.pytorch.model_state import preserve_state
from ..._runtime.pytorch.snapshot import Attribute, Snapshot
from ..._runtime.pytorch.tracking.attributes import AttributeSnapshot, attribute_reads, first_difference
from ..._runtime.pytorch.view import Function, view_of
from ..._verify.model_runner import home_of
from ...errors import BuildError, InputError, VerificationError, brief
from ...runtime import EngineModule

_Places = list[tuple[torch.device, torch.dtype]]
_Outcome = dict[str | None, _Places]  # Of the result, and by name of each argument after the call.
_Devices = frozenset[tuple[str, torch.device]]  # Of the tensor arguments that are not on the CPU, by name.


class Reading:
    """What a method of a model reads on some calls, and the values that all of it has now.

    `reads` can stand in for the calls. With `skips_written`, attributes that the method itself sets are not watched.
    `outcomes` says where the method has left its results. No call is kept.
    """

    def __init__(
        self,
        model: nn.Module,
        function: Function,
        calls: Iterable[Call],
        reads: Collection[Attribute] = (),
        skips_written: bool = False,
    ) -> None:
        view = view_of(model, function)
        with preserve_state(view):
            snapshot = Snapshot(view)
            with attribute_reads(view) as seen:
                self.outcomes = dict(_run(view, call) for call in calls)
            self.reads = {*reads, *seen} - set(snapshot.changed() if skips_written else ())
        self.attributes = AttributeSnapshot(model, self.reads, function)
        self.values = self.attributes.read(model)
        self.checksums = self.attributes.checksums(model)


def _run(view: nn.Module, call: Call) -> tuple[_Devices, _Outcome]:
    """On a copy of the arguments, as the model may change them."""
    signature = Signature.of(view.forward, call, is_tensor)
    signature = replace(signature, changes=tuple(signature.arguments))
    copies = [tensor.clone() for tensor in input_tensors(signature, call.args, call.kwargs)]
    result, arguments = signature.run(view, signature.call(copies))
    return _devices(signature, copies), {name: _places(value) for name, value in {None: result, **arguments}.items()}


def _devices(signature: Signature, tensors: Sequence[Tensor]) -> _Devices:
    named = zip(signature.tensor_names, tensors, strict=True)
    return frozenset((name, tensor.device) for name, tensor in named if not tensor.is_cpu)


def _places(result: Any) -> _Places:
    tree = structure.describe(result, "", is_tensor)
    return [(tensor.device, tensor.dtype) for tensor in structure.flatten(tree, result, is_tensor)]


class TrackedEngine(DispatchedEngine):
    """`options` are those that `module` was converted with, if it may be exported again."""

    def __init__(self, module: EngineModule, reading: Reading, calls: Sequence[Call], options: Options | None) -> None:
        super().__init__(module._program.signature, module._program.engine_spec)
        self.module, self.reading, self.calls, self.options = module, reading, calls, options
        self.widenings = 0
        self._side: torch.cuda.Stream | None = None
        self._hopeless: tuple[object, str] | None = None
        self._places: dict[object, _Places | None] = {}

    def side_stream(self) -> contextlib.AbstractContextManager[object]:
        """One that follows the work so far, so that waiting for the check there is not waiting for the engine."""
        device = self.module.device
        if device.type != "cuda":
            return contextlib.nullcontext()
        if self._side is None or self._side.device != device:
            self._side = torch.cuda.Stream(device)
        self._side.wait_stream(torch.cuda.current_stream(device))
        return torch.cuda.stream(self._side)

    def is_current(self, model: nn.Module) -> bool:
        return self.reading.attributes.read(model) == self.reading.values

    def catch_up(self, model: nn.Module, function: Function, call: Call | None) -> str:
        """Refits if the graph is still the same. Otherwise gives the reason why it takes a new conversion."""
        values = self.reading.attributes.read(model)
        if self._hopeless is None or self._hopeless[0] != values:
            reason = self._refit(model, function, call, values[0] == self.reading.values[0])
            self._hopeless = (values, reason) if reason else None
        return self._hopeless[1] if self._hopeless else ""

    def _refit(self, model: nn.Module, function: Function, call: Call | None, has_same_attributes: bool) -> str:
        view, module = view_of(model, function), self.module
        if not has_same_attributes and not (
            self.options and exports_the_same(view, self.calls, self.options, module._basis)
        ):
            name = first_difference(self.reading.checksums, self.reading.attributes.checksums(model))
            return f"{repr(name) if name else 'one of its submodules'} has changed"
        home = home_of(view) or module.device
        if module.backend == "tensorrt" and home != module.device and not (self.options and self.options.device):
            return f"it has moved to {home}"
        try:
            module._refit(view, [call] if call and self.covers(call) else self.calls[:1] or None)
        except (InputError, VerificationError, BuildError) as error:
            log.info("The refit failed: %s", error)
            return f"its weights have changed, and the engine cannot take them ({brief(error.summary, 200)})"
        if has_same_attributes:
            self.reading.values = self.reading.attributes.read(model)
        else:
            self.reading = Reading(model, function, self.calls)
        return ""

    def covers(self, call: Call) -> bool:
        tensors = self.tensors(call) or ()
        try:
            self.module._program.engine_spec.admit([tuple(t.shape) for t in tensors], list(map(dtype_name, tensors)))
        except InputError:
            return False
        return True

    def as_pytorch_gives(
        self, result: Any, view: Callable[[], nn.Module], call: Call, tensors: Sequence[Tensor]
    ) -> Any:
        """The result on the devices, and under autocast in the types, that the model's own would have."""
        tree, types = self.signature.result, autocast_state()
        setting = (types, *[tensor.device for tensor in tensors])
        if setting not in self._places:
            outcome = self.reading.outcomes.get(_devices(self.signature, tensors))
            if outcome is None or any(types):
                bare = view()
                with preserve_state(bare), contextlib.ExitStack() as stack:
                    for kind, dtype in zip(("cpu", "cuda"), types, strict=True):
                        stack.enter_context(torch.autocast(kind, dtype) if dtype else contextlib.nullcontext())
                    outcome = _run(bare, call)[1]
            places = [place for name in (None, *self.signature.changes) for place in outcome[name]]
            self._places[setting] = None if places == _places(result) else places
        if (wanted := self._places[setting]) is None:
            return result
        pairs = zip(structure.flatten(tree, result, is_tensor), wanted, strict=True)
        return structure.assemble(tree, (tensor.to(*place) for tensor, place in pairs))
