"""Greedy search and sampling without a wait for the GPU at each token.

transformers' own loop makes the first token. This one goes on from the inputs for the next step, with the logits
processors that transformers has made from the options, so it needs to know no option itself.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteria
from transformers.generation import utils

from ..._core.arrays import Array
from ..._core.calls.call import Call
from ...errors import InputError, VerificationError
from ..dispatch.dispatcher import is_being_traced
from .layout import cache_name
from .scores import Processors, applied, are_plain
from .steps import Steps

if TYPE_CHECKING:
    from .dispatch import Generation

_TOKENS_BETWEEN_LOOKS = 4  # At whether every row has finished.
# generate() hands these to its own loops only.
_FOR_OTHER_LOOPS = ("streamer", "assistant_model", "tokenizer", "assistant_tokenizer", "synced_gpus", "custom_generate")


class _StartAgain(Exception):
    """The call needs transformers' own loop after all."""


def generate(generation: Generation, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
    def decode(model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **rest: Any) -> Any:
        return _decode(generation, input_ids, logits_processor, stopping_criteria, rest)

    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_plain = (
        len(args) <= 1 and not is_distributed and all(kwargs.get(name) in (None, False) for name in _FOR_OTHER_LOOPS)
    )
    if is_plain and cache_name(kwargs) is None and not is_being_traced(generation.module):
        with contextlib.suppress(_StartAgain):
            return own_call(*args, **{**kwargs, "custom_generate": decode})
    return own_call(*args, **kwargs)


class _TakeOver(Exception):
    """Leaves transformers' loop, with the step's engine, its inputs and the tokens so far."""


class HandOver(threading.local, StoppingCriteria):
    """As a stopping criterion, it stops nothing, but sees the tokens of this thread's generation."""

    tokens: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self.tokens = input_ids
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def offer(self, generation: Generation, inputs: dict[str, Any], past: int) -> None:
        """Takes over at this step, if the engine can make it and all that follow."""
        (model, dispatcher), tokens = generation.roles["step"], self.tokens
        if tokens is None or not generation.vocabulary or past != tokens.shape[1] - 1:
            return
        if (step := dispatcher.ready_for(model, Call(**inputs))) is not None:
            raise _TakeOver(step, inputs, tokens)


def _decode(generation: Generation, ids: Tensor, processors: Any, criteria: Any, rest: dict[str, Any]) -> Any:
    model, config = generation.module, rest["generation_config"]
    name = utils.GENERATION_MODES_MAPPING[config.get_generation_mode()]
    if name not in ("_sample", "_beam_search"):
        raise _StartAgain
    own_loop, step = getattr(type(model), name), generation.roles["step"][1].module
    is_plain = are_plain(processors) and all(type(each) in (EosTokenCriteria, MaxLengthCriteria) for each in criteria)
    has_hooks = bool(model._forward_hooks or model._forward_pre_hooks)
    is_plain = (
        is_plain and own_loop is utils.GenerationMixin._sample and not (has_hooks or config.return_dict_in_generate)
    )
    if not is_plain or step is None or step.device != ids.device or not _fits(generation, criteria, rest):
        return own_loop(model, ids, logits_processor=processors, stopping_criteria=criteria, **rest)
    watching = type(criteria)([*criteria, generation.hand_over])
    try:
        return own_loop(model, ids, logits_processor=processors, stopping_criteria=watching, **rest)
    except _TakeOver as taken:
        step, inputs, begun = taken.args
    finally:
        generation.hand_over.tokens = None
    tensors = step._tensors((), inputs)
    make = functools.partial(Steps, step, inputs, generation.layout, generation.vocabulary)
    try:
        with generation.pool.lending(step, tensors, make) as steps:
            steps.begin(tensors, begun)
            tokens = _go_on(steps, begun, ids.shape[1], Processors(processors), criteria, config)
    except (InputError, VerificationError):  # transformers' loop then runs the steps at fault in PyTorch.
        raise _StartAgain from None
    generation.roles["step"][1].served += tokens.shape[1] - begun.shape[1]
    return tokens


def _fits(generation: Generation, criteria: Any, rest: dict[str, Any]) -> bool:
    return (
        "inputs_embeds" not in rest
        and criteria.max_length is not None
        and criteria.max_length <= generation.layout.length + 1
    )


def _go_on(steps: Steps, begun: Tensor, start: int, processors: Processors, criteria: Any, config: Any) -> Tensor:
    """`begun` has the tokens so far, of which those from `start` on are new.

    A row that has finished goes on like the others, and is padded at the end.
    """
    ends = [
        token for each in criteria if type(each) is EosTokenCriteria for token in each.eos_token_id.view(-1).tolist()
    ]
    first = length = begun.shape[1]
    while length < criteria.max_length:
        if length == first or length in processors.lengths:
            steps.bias.copy_(applied(processors.masks, steps.tokens[:, :length], torch.zeros_like(steps.bias)))
        looks = bool(ends) and (length - first) % _TOKENS_BETWEEN_LOOKS == 0
        earlier = _fetched(steps.tokens[:, start : max(length - 1, first)]) if looks else None
        steps.step()
        scores = steps.scores
        if config.do_sample and steps.replay.defers_guards:  # Sampling from NaN would end the CUDA context.
            scores = scores.nan_to_num(0.0, torch.inf, -torch.inf)
        if processors.rest:
            scores = applied(processors.rest, steps.tokens[:, :length], scores)
        if config.do_sample:
            steps.ids.copy_(torch.multinomial(scores.softmax(-1), 1))
        else:
            torch.argmax(scores, -1, keepdim=True, out=steps.ids)
        length += 1
        if earlier is not None and np.isin(earlier(), ends).any(1).all():
            break
    tokens = torch.cat([steps.tokens[:, : length - 1], steps.ids], 1)
    return _ended(tokens, start, ends, config._pad_token_tensor) if ends else tokens


def _fetched(tokens: Tensor) -> Callable[[], Array]:
    """Starts a copy to the host. The function waits for that alone, so the GPU is busy with later work meanwhile."""
    copy = tokens.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def result() -> Array:
        if event is not None:
            event.synchronize()
        return copy.numpy()

    return result


def _ended(tokens: Tensor, start: int, ends: Sequence[int], pad: Tensor) -> Tensor:
    """With padding behind each row's end, and without the steps that ran after every row had finished."""
    is_end = np.isin(tokens[:, start:].cpu().numpy(), ends)
    is_behind = is_end.cumsum(1) > is_end
    if is_behind.any():
        tokens[:, start:].masked_fill_(torch.from_numpy(is_behind).to(tokens.device), int(pad))
    return tokens[:, : start + int((~is_behind.all(0)).sum())].contiguous()
