"""Watching a model generate, to learn how it is called and at which sizes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._runtime.pytorch.interception import intercept
from ...errors import brief
from ..programs.target import why_not_an_engine
from .layout import Layout, NotCoveredError, arguments_of, cache_name, constants_in, groups_of, halves, path_of

Inputs = dict[str, Any]
_TEXT = ("input_ids", "attention_mask", "position_ids")


class Watcher:
    """Keeps the prompts and encoder calls of one model that have new shapes, and notes the longest generation."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.length, self.refusal = model, 0, ""
        self.layout: Layout | None = None
        self.empty_cache: Any = None
        self.needs_a_step = False  # Whether the layout is from a stand-in, and no real step has fitted it yet.
        self.prompts: dict[object, Inputs] = {}
        self.sources: dict[object, dict[str, Any]] = {}
        self._encoder = model.get_encoder() if model.config.is_encoder_decoder else None  # type: ignore[operator,union-attr]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(intercept(self.model, "forward", self._forward))
            if self._encoder is not None:
                stack.callback(intercept(self._encoder, "forward", self._encode))
            yield

    def _encode(self, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = arguments_of(own_call, Call(*args, **kwargs))
        if isinstance(source := arguments.get(str(self.model.main_input_name)), Tensor):
            self.sources[source.shape] = _copied(arguments)
        return own_call(*args, **kwargs)

    def _forward(self, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(*args, **kwargs)
        arguments = arguments_of(own_call, call)
        if (name := cache_name(arguments)) is None or why_not_an_engine(self.model, call):
            return own_call(*args, **kwargs)
        cache = arguments[name]
        is_prompt = not (past := int(cache.get_seq_length()))
        empty = copy.deepcopy(cache) if is_prompt else None
        result = own_call(*args, **kwargs)
        try:
            self.length = max(self.length, halves(cache)[0].get_seq_length())
            if is_prompt:
                self._add_prompt(name, arguments, result, empty, own_call)
            elif self.layout is not None:
                self.layout.inputs(arguments, past)
                self.needs_a_step = False
        except NotCoveredError as reason:
            self.refusal = str(reason)
        return result

    def _add_prompt(self, name: str, arguments: Mapping[str, Any], result: Any, empty: Any, forward: Any) -> None:
        """One with an image or with embeddings stays in PyTorch. Its tokens alone then stand in for it."""
        has_encoder = halves(empty)[1] is not None or "encoder_hidden_states" in arguments
        if not has_encoder and (tokens := _tokens_alone(arguments)) is not None:
            arguments = {**tokens, name: copy.deepcopy(empty)}
            if self.layout is None:
                try:
                    result, self.needs_a_step = forward(**arguments), True
                except Exception as error:
                    raise NotCoveredError(f"it fails on tokens alone ({brief(error)})") from error
        layout = self.layout or self._layout(name, arguments, result, empty, forward)
        inputs = _copied(layout.inputs(arguments, 0))
        self.prompts.setdefault(tuple(each.shape for each in inputs.values()), inputs)
        self.layout, self.empty_cache = layout, empty

    def _layout(self, name: str, arguments: Mapping[str, Any], result: Any, empty: Any, forward: Any) -> Layout:
        own, cross = halves(arguments[name])
        fields = dict(result) if isinstance(result, Mapping) else {}
        returned = cache_name(fields)
        if returned is None or fields.keys() - {"encoder_last_hidden_state"} != {"logits", returned}:
            raise NotCoveredError("it returns more than logits and a cache")
        is_bare_decoder = "encoder_hidden_states" in arguments
        has_positions = "decoder_" * (cross is not None and not is_bare_decoder) + "position_ids" in arguments
        layout = Layout(
            name, constants_in(arguments), has_positions, structure.class_name(type(result)), returned, groups_of(own)
        )
        if is_bare_decoder:
            return replace(layout, cross_groups=() if cross is None else groups_of(cross), is_bare_decoder=True)
        if cross is None:
            return layout
        layout = replace(layout, cross_groups=groups_of(cross), encoder_input=str(self.model.main_input_name))
        outputs, mask = arguments.get("encoder_outputs"), arguments.get("attention_mask")
        again = {**arguments, name: copy.deepcopy(empty)}
        reads_mask = not layout.reads_text and outputs is not None and _reads_mask(forward, again, result)
        if hasattr(outputs, "attention_mask"):
            return replace(layout, encoder_result=structure.class_name(type(outputs)), refuses_mask=reads_mask)
        if reads_mask:
            return replace(layout, refuses_mask=True) if mask is None else replace(layout, mask_length=mask.shape[-1])
        if self._encoder is None or not self.sources:
            return layout
        constants = constants_in(list(self.sources.values())[-1])
        return replace(layout, encoder=path_of(self._encoder, self.model), encoder_constants=constants)


def _tokens_alone(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments without other tensors than a text prompt has, or None if there are no such others."""
    others = {
        name
        for name, value in arguments.items()
        if name not in _TEXT and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
    }
    kept = {name: value for name, value in arguments.items() if name not in others}
    if "inputs_embeds" in others:
        embedded = arguments["inputs_embeds"]
        kept["input_ids"] = torch.ones(embedded.shape[:2], dtype=torch.int64, device=embedded.device)
    return kept if others else None


def _reads_mask(forward: Any, arguments: Mapping[str, Any], result: Any) -> bool:
    """Whether the decoder's result changes with the mask of the encoder's input. Whisper's does not."""
    encoded = arguments["encoder_outputs"][0]
    mask = torch.zeros(encoded.shape[:2], dtype=torch.int64, device=encoded.device)
    mask[:, 0] = 1
    try:
        return not torch.equal(forward(**{**arguments, "attention_mask": mask})["logits"], result["logits"])
    except Exception:  # It wants a mask of another length.
        return True


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    with torch.inference_mode(False):
        return {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in values.items()}
