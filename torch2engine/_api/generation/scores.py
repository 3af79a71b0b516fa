"""The logits processors that the loop on the GPU can use, and those of them that amount to one addition."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import transformers as hf
from torch import Tensor

# These only rule tokens out. Each is listed with the lengths at which it changes its mind.
_MASKS: dict[type, Callable[[Any], Sequence[int]]] = {
    hf.MinLengthLogitsProcessor: lambda each: [each.min_length],
    hf.MinNewTokensLengthLogitsProcessor: lambda each: [each.prompt_length_to_skip + each.min_new_tokens],
    hf.SuppressTokensAtBeginLogitsProcessor: lambda each: [each.begin_index, each.begin_index + 1],
    hf.SuppressTokensLogitsProcessor: lambda each: [],
}
# These scale each score by itself, so a mask does the same before them as after.
_SCALES = (hf.RepetitionPenaltyLogitsProcessor, hf.TemperatureLogitsWarper)
_OTHERS = (
    hf.TopKLogitsWarper,
    hf.TopPLogitsWarper,
    hf.MinPLogitsWarper,
    hf.ForcedBOSTokenLogitsProcessor,
    hf.ForcedEOSTokenLogitsProcessor,
    hf.InfNanRemoveLogitsProcessor,
    hf.LogitNormalization,
)


def are_plain(processors: Sequence[Any]) -> bool:
    """Whether they look only at the tokens and the scores, so that a few extra steps leave no trace."""
    return all(type(each) in (*_MASKS, *_SCALES, *_OTHERS) for each in processors)


class Processors:
    """`masks` can be added to the logits as a bias, which changes only at the `lengths`. The `rest` always run."""

    def __init__(self, processors: Sequence[Any]) -> None:
        leading = itertools.takewhile(lambda each: type(each) not in _OTHERS, processors)
        self.masks = [each for each in leading if type(each) in _MASKS]
        self.rest = [each for each in processors if each not in self.masks]
        self.lengths = {int(length) for each in self.masks for length in _MASKS[type(each)](each)}


def applied(processors: Sequence[Any], tokens: Tensor, scores: Tensor) -> Tensor:
    for each in processors:
        scores = each(tokens, scores)
    return scores
