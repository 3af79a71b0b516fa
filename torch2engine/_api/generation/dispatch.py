"""Sending the calls that `generate` makes of a model to the engines for the encoder, the prompt and the step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from ..._core.calls.call import Call
from ..._runtime.pytorch.interception import Site, intercept, underneath
from ..._runtime.pytorch.view import function_of
from ..._runtime.stream_state import specializing
from ..dispatch.dispatcher import IN_PYTORCH, Dispatcher, is_being_traced
from ..dispatch.pool import Pool
from ..programs.part import Part
from ..programs.target import why_not_an_engine
from .buffers import Buffers
from .functions import Encoder, Prompt, Step
from .layout import Layout, NotCoveredError, arguments_of, cache_name, class_named, halves, unstacked
from .loop import HandOver, generate
from .steps import Steps


def has_few_shapes(axes: Collection[str]) -> bool:
    """Not where a length varies. Kernels for each length would take seconds to compile."""
    return "tokens" not in axes and "source" not in axes


class Generation(Part):
    """The transformers cache of each call stays complete, so any step can run in PyTorch instead."""

    def __init__(self, site: Site, model: nn.Module, layout: Layout) -> None:
        self.site, self.module, self.layout = site, model, layout
        name, forward = site.path or type(model).__name__, function_of(model, underneath(model.forward))
        self.roles = {
            role: (model, Dispatcher(kind(layout, forward), name))
            for role, kind in (("prompt", Prompt), ("step", Step))
        }
        if layout.encoder is not None:
            encoder = model.get_submodule(layout.encoder)
            function = Encoder(layout, function_of(encoder, underneath(encoder.forward)))
            self.roles["encoder"] = encoder, Dispatcher(function, f"The encoder of {name}")
        self._result = class_named(layout.result)
        self._buffers: weakref.WeakKeyDictionary[Any, Buffers] = weakref.WeakKeyDictionary()
        self.pool = Pool[Steps]()
        self.hand_over, self.vocabulary = HandOver(), 0

    @property
    def description(self) -> Mapping[str, Any]:
        return {"generation": asdict(self.layout)}

    def install(self) -> list[Callable[[], None]]:
        removers = [intercept(self.module, "forward", self._forward)]
        removers += [intercept(self.module, "generate", functools.partial(generate, self))]
        return removers + [
            intercept(module, "forward", self._encode) for r, (module, _) in self.roles.items() if r == "encoder"
        ]

    def _run(self, role: str, inputs: Mapping[str, Any]) -> Any:
        module, dispatcher = self.roles[role]
        engine = dispatcher.module
        with specializing(engine is None or has_few_shapes(engine._program.engine_spec.profiles[0])):
            return dispatcher(module, Call(**inputs))

    def _answer(self, role: str, own_call: Any, call: Call, compute: Callable[[dict[str, Any]], Any]) -> Any:
        module, dispatcher = self.roles[role]
        try:
            if reason := why_not_an_engine(module, call):
                raise NotCoveredError(reason)
            result = compute(arguments_of(own_call, call))
        except NotCoveredError as reason:
            result = dispatcher.in_pytorch(module, str(reason))
        return underneath(own_call)(*call.args, **call.kwargs) if result is IN_PYTORCH else result

    def _encode(self, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        def compute(arguments: dict[str, Any]) -> Any:
            encoded = self._run("encoder", self.layout.encoder_inputs(arguments))
            return encoded if encoded is IN_PYTORCH else BaseModelOutput(encoded)

        if is_being_traced(self.module):
            return own_call(*args, **kwargs)
        return self._answer("encoder", own_call, Call(*args, **kwargs), compute)

    def _forward(self, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_being_traced(self.module) or cache_name(arguments_of(own_call, Call(*args, **kwargs))) is None:
            return own_call(*args, **kwargs)
        return self._answer("step", own_call, Call(*args, **kwargs), self._decode)

    def _decode(self, arguments: dict[str, Any]) -> Any:
        layout, cache = self.layout, arguments[str(cache_name(arguments))]
        own, cross = halves(cache)
        past = own.get_seq_length()
        inputs = layout.inputs(arguments, past)
        if (cross is None) == bool(layout.cross_groups) or (
            cross is not None and bool(cross.get_seq_length()) != bool(past)
        ):
            raise NotCoveredError("some calls bring a cache of another form")
        if past and inputs["ids"].shape[1] != 1:
            raise NotCoveredError("some calls add several tokens to a cache that is not empty")
        if past + inputs["ids"].shape[1] > layout.length:
            raise NotCoveredError(f"some calls go beyond {layout.length} tokens. max_tokens= raises that bound")
        buffers = self._buffers.get(cache)
        if past and (buffers is None or not buffers.mirrors(cache)):
            buffers = self._buffers[cache] = Buffers(layout, cache)
        buffers = buffers if past else None
        if buffers is None:
            result = self._run("prompt", inputs)
        else:
            self.hand_over.offer(self, step_inputs := buffers.step_inputs(inputs), past)
            result = self._run("step", step_inputs)
        if result is IN_PYTORCH:
            return result
        for number, entry in enumerate(unstacked(layout.groups, result[1])):
            own.update(*entry, number)
        if buffers is not None:
            buffers.append(result[1], cache)
        for number, entry in enumerate(unstacked(layout.cross_groups, result[2]) if buffers is None else ()):
            cross.update(*entry, number)
            cache.is_updated[number] = True
        self.vocabulary = result[0].shape[-1]
        passed_on = {"encoder_last_hidden_state": inputs["encoded"]} if layout.prefix else {}
        return self._result(logits=result[0], **{layout.result_cache: cache}, **passed_on)
