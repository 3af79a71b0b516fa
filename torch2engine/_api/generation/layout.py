"""How a model's `forward` takes its tokens and its key-value cache, as the calls of `generate` show it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from ..._core.calls.call import Call

Groups = Sequence[Sequence[int]]  # Slot 2 * n has the keys of layer n, and the next its values.
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class NotCoveredError(Exception):
    """Says, as a clause, why a call cannot run on the engines."""


def arguments_of(method: Callable[..., Any], call: Call) -> dict[str, Any]:
    """By name, and without those that only switch something off."""
    names = inspect.signature(method).parameters if call.args else ()
    given = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
    return {k: v for k, v in given.items() if v is not None and not (v is False and k.startswith("output_"))}


def cache_name(arguments: Mapping[str, Any]) -> str | None:
    return next((name for name, value in arguments.items() if isinstance(value, cache_utils.Cache)), None)


def halves(cache: Any) -> tuple[Any, Any]:
    """The caches of self-attention and of cross-attention. A decoder alone has None for the second."""
    own, cross = getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None)
    for each in (own, cross):
        is_plain = type(each) is cache_utils.DynamicCache and not getattr(each, "offloading", False)
        if each is not None and not (is_plain and all(type(layer).__name__ in _PLAIN_LAYERS for layer in each.layers)):
            raise NotCoveredError(f"its {type(each).__name__} holds more than keys and values that grow")
    return own, cross


def slots_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def groups_of(cache: Any) -> list[list[int]]:
    """The keys and the values, grouped by their heads and head size. Each group is one tensor to the engines."""
    found: dict[object, list[int]] = {}
    for slot, tensor in enumerate(slots_of(cache)):
        if not isinstance(tensor, Tensor) or tensor.dim() != 4:
            raise NotCoveredError(f"layer {slot // 2} of its cache is not filled with keys and values")
        found.setdefault((slot % 2, tensor.shape[1], tensor.shape[3], tensor.dtype), []).append(slot)
    return list(found.values())


def unstacked(groups: Groups, stacks: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The keys and values of each layer."""
    slots = {slot: stack[row] for group, stack in zip(groups, stacks, strict=True) for row, slot in enumerate(group)}
    return [(slots[slot], slots[slot + 1]) for slot in range(0, len(slots), 2)]


@dataclass(frozen=True)
class Layout:
    """The names of the arguments, the other arguments' values, and the result's class. Files hold these fields.

    `length` is the most tokens that the cache holds. `encoder` is the encoder's path inside the model, if it has one.
    `source_length` is what the step pads the encoder's outputs to, where a mask can hide the padding.

    A speech model's decoder may take that mask in two other forms. With `mask_length`, it has a flag for each of the
    encoder's input frames, and the step pads it to that length. With `encoder_result`, it is a field of the encoder's
    result, which has that class. `refuses_mask` is set if the decoder would read a mask that the engines do not take.

    With `is_bare_decoder`, the model is the decoder alone, and gets the encoder's outputs as `encoder_hidden_states`.
    With `aligns_right`, the step shows the model its past at the end of the cache, and not at the start.
    With `transposes_values`, the step's cache holds the values with their positions on the last axis.
    """

    cache: str
    constants: Mapping[str, Any]
    has_positions: bool
    result: str
    result_cache: str
    groups: Groups
    cross_groups: Groups = ()
    length: int = 0
    encoder: str | None = None
    encoder_input: str = ""
    encoder_constants: Mapping[str, Any] | None = None
    source_length: int = 0
    mask_length: int = 0
    encoder_result: str = ""
    refuses_mask: bool = False
    is_bare_decoder: bool = False
    aligns_right: bool = False
    transposes_values: bool = False

    @property
    def prefix(self) -> str:
        return "decoder_" * (bool(self.cross_groups) and not self.is_bare_decoder)

    @property
    def reads_text(self) -> bool:
        """Whether the encoder's input is text, whose mask the decoder needs too."""
        return self.encoder_input == "input_ids"

    @property
    def masks_source(self) -> bool:
        return self.reads_text or self.is_bare_decoder or bool(self.mask_length or self.encoder_result)

    def swapped(self, groups: Groups, stacks: Sequence[Tensor]) -> list[Tensor]:
        """Views that turn the step's cache into transformers' order of axes, or back."""
        pairs = zip(groups, stacks, strict=True)
        return [stack.transpose(3, 4) if self.transposes_values and group[0] % 2 else stack for group, stack in pairs]

    def inputs(self, arguments: Mapping[str, Any], past: int) -> dict[str, Tensor]:
        """The tensors of a call, under the engines' names, with full masks in place of missing ones."""
        rest = {name: value for name, value in arguments.items() if name != self.cache}
        ids, mask, positions = (
            rest.pop(self.prefix + name, None) for name in ("input_ids", "attention_mask", "position_ids")
        )
        if not isinstance(ids, Tensor) or ids.dim() != 2 or (positions is not None) != self.has_positions:
            raise NotCoveredError("some calls give their tokens or positions in another form")
        batch, count = ids.shape
        found = {"ids": ids, "mask": _mask(mask, ids, past + count)}
        if positions is not None:
            if positions.dim() != 2:
                raise NotCoveredError("its positions have several axes")
            found["positions"] = positions.expand(batch, -1)
        if self.cross_groups or self.is_bare_decoder:
            outputs = rest.pop("encoder_hidden_states" if self.is_bare_decoder else "encoder_outputs", None)
            if outputs is None:
                raise NotCoveredError("some calls have no encoder outputs")
            found.update(self._source(outputs, rest.pop("encoder_" * self.is_bare_decoder + "attention_mask", None)))
        _require_same(rest, self.constants)
        return found

    def _source(self, outputs: Any, mask: Any) -> dict[str, Tensor]:
        encoded = outputs if self.is_bare_decoder else outputs[0]
        length = encoded.shape[1]
        if self.refuses_mask and mask is not None:
            raise NotCoveredError("some calls have a mask for the encoder's input")
        if self.encoder_result:
            mask = getattr(outputs, "attention_mask", None)
        elif self.mask_length:
            if mask is None:
                raise NotCoveredError("some calls have no mask for the encoder's input")
            length = mask.shape[-1]
        return {"encoded": encoded, **({"source_mask": _mask(mask, encoded, length)} if self.masks_source else {})}

    def encoder_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        rest = dict(arguments)
        source, mask = rest.pop(self.encoder_input, None), rest.pop("attention_mask", None)
        if not isinstance(source, Tensor):
            raise NotCoveredError(f"some calls have no {self.encoder_input}")
        if not self.reads_text and mask is not None and not mask.all():
            raise NotCoveredError("some calls mask the encoder's input")
        _require_same(rest, self.encoder_constants or {})
        return {"source": source, **({"mask": _mask(mask, source, source.shape[1])} if self.reads_text else {})}

    def arguments(self, inputs: Mapping[str, Tensor | None], cache: Any) -> dict[str, Any]:
        """The inverse of `inputs`."""
        from transformers.modeling_outputs import BaseModelOutput

        names = {"ids": "input_ids", "mask": "attention_mask", "positions": "position_ids"}
        found: dict[str, Any] = {self.prefix + name: inputs.get(key) for key, name in names.items()}
        encoded, mask = inputs.get("encoded"), inputs.get("source_mask")
        if self.is_bare_decoder:
            found.update(encoder_hidden_states=encoded, encoder_attention_mask=mask)
        elif self.encoder_result:
            found["encoder_outputs"] = class_named(self.encoder_result)(encoded, attention_mask=mask)
        elif encoded is not None:
            found.update(encoder_outputs=BaseModelOutput(encoded), attention_mask=mask)  # type: ignore[arg-type]
        return {**{k: v for k, v in found.items() if v is not None}, self.cache: cache, **self.constants}


def class_named(name: str) -> Any:
    """One from a module that is imported already, as the model's own are."""
    home, _, last = name.rpartition(".")
    return vars(sys.modules[home])[last]


def _mask(given: Any, like: Tensor, length: int) -> Tensor:
    if given is None:
        return torch.ones(len(like), length, dtype=torch.int64, device=like.device)
    if not isinstance(given, Tensor) or given.shape != (len(like), length):
        raise NotCoveredError("some calls have a mask that is not one flag for each token")
    return given.long()


def _require_same(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name in {**given, **wanted}:
        value = given.get(name, wanted.get(name) if name == "return_dict" else None)
        if type(value) is not type(wanted.get(name)) or value != wanted.get(name):
            raise NotCoveredError(f"some calls differ in {name!r}")


def constants_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if type(value) in (bool, int, float, str)}


def path_of(inner: nn.Module, model: nn.Module) -> str | None:
    return next((path for path, module in model.named_modules() if module is inner), None)
