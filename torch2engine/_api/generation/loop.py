"""Greedy search and sampling without a wait for the GPU at each token.

transformers' own loop makes the first two tokens. This one goes on from the inputs of that step, with the logits
processors that transformers has made from the options, so it needs to know no option itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteria
from transformers.generation import utils

from ..._core.calls.spec import OutOfRange
from ..dispatch.dispatcher import is_being_traced
from .buffers import Buffers
from .layout import cache_name

if TYPE_CHECKING:
    from .dispatch import Generation

_TOKENS_BETWEEN_WAITS = 8
# generate() hands these to its own loops only.
_FOR_OTHER_LOOPS = ("streamer", "assistant_model", "tokenizer", "assistant_tokenizer", "synced_gpus", "custom_generate")
# They look only at the tokens and the scores, so that a few extra steps leave no trace.
_PLAIN_PROCESSORS = ("Temperature", "Top", "MinP", "RepetitionPenalty", "SuppressTokens", "MinLength", "MinNewTokens")


class _StartAgain(Exception):
    """The call needs transformers' own loop after all."""


def generate(generation: Generation, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
    def decode(model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **rest: Any) -> Any:
        return _decode(generation, input_ids, logits_processor, stopping_criteria, rest)

    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_plain = (
        len(args) <= 1 and not is_distributed and all(kwargs.get(name) in (None, False) for name in _FOR_OTHER_LOOPS)
    )
    try:
        if is_plain and cache_name(kwargs) is None and not is_being_traced(generation.module):
            with contextlib.suppress(_StartAgain):
                return own_call(*args, **{**kwargs, "custom_generate": decode})
        return own_call(*args, **kwargs)
    finally:
        generation.last.buffers = None


class _HandOver(StoppingCriteria):
    """Stops transformers' loop once a step has run on the engine."""

    def __init__(self, generation: Generation) -> None:
        self.buffers: Buffers | None = None
        self._generation = generation

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self.buffers = self._generation.last.buffers
        return torch.full((len(input_ids),), self.buffers is not None, device=input_ids.device)


def _decode(generation: Generation, ids: Tensor, processors: Any, criteria: Any, rest: dict[str, Any]) -> Any:
    model, config = generation.module, rest["generation_config"]
    name = utils.GENERATION_MODES_MAPPING[config.get_generation_mode()]
    if name not in ("_sample", "_beam_search"):
        raise _StartAgain
    own_loop, step = getattr(type(model), name), generation.roles["step"][1].module
    is_plain = all(
        type(each).__module__.startswith("transformers.") and type(each).__name__.startswith(_PLAIN_PROCESSORS)
        for each in processors
    ) and all(type(each) in (EosTokenCriteria, MaxLengthCriteria) for each in criteria)
    has_hooks = bool(model._forward_hooks or model._forward_pre_hooks)
    is_plain = (
        is_plain and own_loop is utils.GenerationMixin._sample and not (has_hooks or config.return_dict_in_generate)
    )
    if not is_plain or step is None or step.device != ids.device or not _fits(generation, criteria, rest):
        return own_loop(model, ids, logits_processor=processors, stopping_criteria=criteria, **rest)
    hand_over = _HandOver(generation)
    begun = own_loop(
        model, ids, logits_processor=processors, stopping_criteria=type(criteria)([*criteria, hand_over]), **rest
    )
    if hand_over.buffers is None:
        return begun
    try:
        return _go_on(generation, hand_over.buffers, begun, ids.shape[1], processors, criteria, config)
    except OutOfRange:
        raise _StartAgain from None


def _fits(generation: Generation, criteria: Any, rest: dict[str, Any]) -> bool:
    return (
        "inputs_embeds" not in rest
        and criteria.max_length is not None
        and criteria.max_length <= generation.layout.length + 1
    )


def _go_on(
    generation: Generation, buffers: Buffers, begun: Tensor, start: int, processors: Any, criteria: Any, config: Any
) -> Tensor:
    """`begun` has the tokens so far, of which those from `start` on are new."""
    dispatcher = generation.roles["step"][1]
    step, length, limit = dispatcher.tracked[0].module, begun.shape[1], criteria.max_length
    ends: Sequence[Tensor] = [each.eos_token_id.to(begun.device) for each in criteria if type(each) is EosTokenCriteria]
    end = torch.cat([each.reshape(-1) for each in ends]) if ends else None
    pad = config._pad_token_tensor.to(begun.device) if ends else None
    tokens = torch.cat([begun, begun.new_zeros(len(begun), max(limit - length, 0))], 1)
    finished = None if end is None else (begun[:, start:, None] == end).any(2).any(1)

    # The engine replays its CUDA graph on these tensors, so they are updated in place.
    inputs = {
        name: each.clone() if name in ("ids", "index", "positions") else each for name, each in buffers.inputs.items()
    }
    counters = [inputs[name] for name in ("index", "positions") if name in inputs]
    torch._foreach_add_(counters, length - 1 - buffers.length)  # transformers may have run ahead, and undone that.
    buffers.length = length - 1
    tensors, pending, first = step._tensors((), inputs), None, length
    while length < limit:
        if finished is not None and (length - first) % _TOKENS_BETWEEN_WAITS == 0 and finished.all():
            break
        inputs["ids"].copy_(tokens[:, length - 1 : length])
        torch._foreach_add_(counters, 1)
        (logits, new), guards = step._start(tensors)
        buffers.append(new)
        if config.do_sample and guards is not None:  # Sampling from a tripped guard's NaN would end the CUDA context.
            logits = logits.nan_to_num(0.0)
        scores = processors(tokens[:, :length], logits[:, -1].float())
        chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        if finished is not None and end is not None:
            chosen = torch.where(finished, pad, chosen)  # type: ignore[arg-type]
            finished |= (chosen[:, None] == end).any(1)
        tokens[:, length] = chosen
        length += 1
        dispatcher.served += 1
        if pending is not None:
            pending.wait()
        pending = guards
    if pending is not None:
        pending.wait()
    if end is not None:  # Cuts the steps that ran after every row had finished.
        running = ((tokens[:, start:length, None] == end).any(2).cumsum(1) == 0).any(0)
        length = min(length, start + int(running.sum()) + 1)
    return tokens[:, :length].contiguous()
