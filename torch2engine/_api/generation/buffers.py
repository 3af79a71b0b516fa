"""The cache of one generation, in the form that the step's engine reads."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import Layout, halves, slots_of


class Buffers:
    """A copy of a transformers cache at its full length. New entries are written in place.

    Each generation has its own, so threads share none.
    """

    def __init__(self, layout: Layout, cache: Any) -> None:
        own, cross = halves(cache)
        self._layout, self.length, slots = layout, own.get_seq_length(), slots_of(own)
        stacks = []
        for group in layout.groups:
            batch, heads, _, size = slots[group[0]].shape
            stacks.append(stack := slots[group[0]].new_zeros(len(group), batch, heads, layout.length, size))
            kept = (slots[slot] for slot in group)  # A sliding window has kept only its last entries.
            stack[:, :, :, : self.length] = torch.stack([_padded(each, 2, self.length, before=True) for each in kept])
        self.cache = [stack.contiguous() for stack in layout.swapped(layout.groups, stacks)]
        slots = [] if cross is None else slots_of(cross)
        stacks = [torch.stack([slots[slot] for slot in group]) for group in layout.cross_groups]
        stacks = [_padded(stack, 3, layout.source_length) for stack in stacks]
        self.cross = [stack.contiguous() for stack in layout.swapped(layout.cross_groups, stacks)]
        self._mirrored: list[Tensor] = []

    def mirrors(self, cache: Any) -> bool:
        """Not once other code has changed the cache, as beam search does when it reorders it."""
        now = _all_slots(cache)
        return len(now) == len(self._mirrored) and all(map(operator.is_, now, self._mirrored))

    def step_inputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """The causal mask hides the places after the index, so the padding there may be ones."""
        mask = F.pad(inputs["mask"], (0, self._layout.length - inputs["mask"].shape[1]), value=1)
        index = torch.full((), self.length, device=mask.device)
        found = {**inputs, "mask": mask, "index": index, "cache": self.cache, "cross": self.cross}
        if length := self._layout.source_length:
            found["encoded"] = _padded(inputs["encoded"], 1, length)
            found["source_mask"] = _padded(inputs["source_mask"], 1, self._layout.mask_length or length)
        return found

    def append(self, new: Sequence[Tensor], cache: Any) -> None:
        """`cache` is the transformers cache, which has just got the same entries."""
        for stack, entry in zip(self._layout.swapped(self._layout.groups, self.cache), new, strict=True):
            stack[:, :, :, self.length : self.length + 1] = entry
        self.length += 1
        self._mirrored = _all_slots(cache)


def _padded(tensor: Tensor, axis: int, length: int, before: bool = False) -> Tensor:
    """With zeros up to the length. A longer one stays whole."""
    if (missing := length - tensor.shape[axis]) <= 0:
        return tensor
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1 - axis) + ((missing, 0) if before else (0, missing)))


def _all_slots(cache: Any) -> list[Tensor]:
    return [tensor for half in halves(cache) if half is not None for tensor in slots_of(half)]
