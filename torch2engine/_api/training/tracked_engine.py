"""One engine that follows a model's weights, attributes and input sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._core.calls.spec import EngineSpec
from ..._core.options import Options
from ..._core.progress import log
from ..._export.describe import described
from ..._export.stages import exported
from ..._pipeline.caching import graph_digest
from ..._pipeline.convert import convert_now
from ..._runtime.pytorch.memory import dtype_name, is_tensor
from ..._runtime.pytorch.model_state import owned_tensors, preserve_state
from ...errors import BuildError, Error, ExportError, InputError, VerificationError
from .attributes import AttributeSnapshot, attribute_reads
from .capacity import with_spare_capacity

MOST_WIDENINGS = 5


def autocast_state() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")
    )


class TrackedEngine:
    """A `view` is the model with its own `forward` and without its own hooks, which run around the engine."""

    def __init__(self, model: nn.Module, view: nn.Module, calls: Sequence[Call], options: Options) -> None:
        self._options = options
        self._side: torch.cuda.Stream | None = None
        self.widenings = 0 if options.profiles is None else MOST_WIDENINGS
        self._build(view, calls, None)
        self._calls = [self._kept(call) for call in calls]
        self._observe(model, view)

    def tensors(self, call: Call) -> Sequence[Tensor] | None:
        """The call's tensors, if it differs from this engine's calls only in their sizes and values."""
        program = self.module._program
        try:
            tensors = program.signature.flatten(call.args, call.kwargs, is_tensor)
        except InputError:
            return None
        pairs = zip(tensors, program.engine_spec.inputs, strict=True)
        return tensors if all(t.dim() == len(s.shape) and dtype_name(t) == s.dtype for t, s in pairs) else None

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
        return self._attributes.read(model) == self._reading

    def catch_up(self, model: nn.Module, view: nn.Module, call: Call) -> None:
        """Refits if the graph is still the same, and else converts again."""
        same_graph = self._attributes.read(model)[0] == self._reading[0] or self._exports_the_same(view)
        home = next((tensor.device for tensor in owned_tensors(view).values() if tensor.is_cuda), self.module.device)
        moved = self._options.device is None and self.module.backend == "tensorrt" and home != self.module.device
        try:
            if moved or not same_graph:
                raise InputError("The model is no longer the one that was converted.")
            self.module.refit(view, samples=[call if self._covers(call) else self._calls[0]])
        except (InputError, VerificationError, BuildError) as error:
            log.info("Converting again: %s", error)
            calls = [*self._calls, self._kept(call)] if self._covers(call) else self._calls
            self._convert(view, calls, self._in_use)
        self._observe(model, view)

    def widen(self, model: nn.Module, view: nn.Module, call: Call) -> None:
        self.widenings += 1
        calls = [*self._calls, self._kept(call)]
        self._build(view, calls, self.module._program.engine_spec)
        self._calls = calls
        self._observe(model, view)

    def as_pytorch_gives(
        self, result: Any, view: Callable[[], nn.Module], call: Call, tensors: Sequence[Tensor]
    ) -> Any:
        """The result on the devices, and under autocast in the types, that the model's own would have."""
        tree, types = self.module._program.signature.result, autocast_state()
        setting = (types, *(tensor.device for tensor in tensors))
        if setting not in self._places:
            bare = view()
            with preserve_state(bare), contextlib.ExitStack() as stack:
                for kind, dtype in zip(("cpu", "cuda"), types, strict=True):
                    stack.enter_context(torch.autocast(kind, dtype) if dtype else contextlib.nullcontext())
                own = structure.flatten(tree, bare(*call.args, **call.kwargs), is_tensor)
            places = [(tensor.device, tensor.dtype) for tensor in own]
            alike = places == [(tensor.device, tensor.dtype) for tensor in structure.flatten(tree, result, is_tensor)]
            self._places[setting] = None if alike else places
        if (wanted := self._places[setting]) is None:
            return result
        pairs = zip(structure.flatten(tree, result, is_tensor), wanted, strict=True)
        return structure.assemble(tree, (tensor.to(*place) for tensor, place in pairs))

    def _kept(self, call: Call) -> Call:
        """A copy, as data loaders may reuse their buffers."""
        signature = self.module._program.signature
        with torch.inference_mode(False):
            return signature.call([t.detach().clone() for t in signature.flatten(call.args, call.kwargs, is_tensor)])

    def _covers(self, call: Call) -> bool:
        tensors = self.tensors(call) or ()
        try:
            self.module._program.engine_spec.admit([tuple(t.shape) for t in tensors], list(map(dtype_name, tensors)))
        except InputError:
            return False
        return True

    def _build(self, view: nn.Module, calls: Sequence[Call], earlier: EngineSpec | None) -> None:
        options = self._options
        if options.profiles is None:
            spacious = with_spare_capacity(view, calls, options, earlier)
            try:
                return self._convert(view, calls, spacious)
            except (ExportError, BuildError, VerificationError) as error:
                if not spacious.profiles:
                    raise
                log.info("Converting for just the sizes seen: %s", error)
        self._convert(view, calls, options)

    def _convert(self, view: nn.Module, calls: Sequence[Call], options: Options) -> None:
        self.module = convert_now(view, None, calls, options)
        self._in_use = options

    def _exports_the_same(self, view: nn.Module) -> bool:
        """Many attributes are only counters or caches. An export tells, in a fraction of a build's time."""
        basis, exporter = self.module._basis, self.module.report.exporter
        if not basis.exported:
            return False
        try:
            with described(view, None, self._calls, self._in_use) as source:
                return (
                    graph_digest(exported(source, exporter, self._in_use, source.export_limit), source)
                    == basis.exported
                )
        except Error:
            return False

    def _observe(self, model: nn.Module, view: nn.Module) -> None:
        with preserve_state(view), attribute_reads(view) as reads:
            for call in self._calls:
                view(*call.args, **call.kwargs)
        self._attributes = AttributeSnapshot(model, reads, id(view))
        self._reading = self._attributes.read(model)
        self._places: dict[object, list[tuple[torch.device, torch.dtype]] | None] = {}
