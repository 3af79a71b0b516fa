"""The tensors on which the loop replays the step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...runtime import EngineModule
from .layout import Layout


class Steps:
    """The step's inputs at fixed addresses. The caller reads `scores` after each step, and puts its choice in `ids`.

    `tokens` has the tokens that the steps have read. `bias` is added to the logits.
    """

    def __init__(self, module: EngineModule, inputs: Mapping[str, Any], layout: Layout, vocabulary: int) -> None:
        batch, length = inputs["mask"].shape
        with torch.inference_mode(False):  # A later generation may write them outside that mode.
            self._inputs = tree_map(lambda each: each.new_empty(each.shape), dict(inputs))
            self.ids: Tensor = self._inputs["ids"]
            self.tokens = self.ids.new_empty(batch, length + 1)
            self.bias, self.scores = (self.ids.new_empty(batch, vocabulary, dtype=torch.float32) for _ in range(2))
        self._cache = layout.swapped(layout.groups, self._inputs["cache"])
        self._tensors = module._tensors((), self._inputs)
        self.replay = module._replay(self._tensors)

    def begin(self, tensors: Sequence[Tensor], tokens: Tensor) -> None:
        """Takes the inputs of the step that reads the last of the `tokens`."""
        for own, given in zip(self._tensors, tensors, strict=True):
            own.copy_(given)
        self.tokens[:, : tokens.shape[1]] = tokens

    def step(self) -> None:
        self.replay(self._advance)

    def _advance(self, outputs: Sequence[Tensor]) -> None:
        (logits, *new), index = outputs, self._inputs["index"].view(1)
        for stack, entry in zip(self._cache, new, strict=True):
            stack.index_copy_(3, index, entry)
        self.tokens.index_copy_(1, index, self.ids)
        torch.add(logits[:, -1], self.bias, out=self.scores)
        index.add_(1)
        if "positions" in self._inputs:
            self._inputs["positions"].add_(1)
