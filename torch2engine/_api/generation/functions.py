"""The encoder, the prompt and the step, as functions of tensors alone. Each becomes one engine.

The step reads a cache of fixed length and a position, so its shapes are the same at every length. It returns only the
new keys and values, which the caller writes into the cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from ..._runtime.pytorch.view import Function
from .layout import Groups, Layout, unstacked


class _Layer(cache_utils.DynamicLayer):
    """With `index`, the past has a fixed length, and the new entry takes that place in it.

    It holds every position. For a sliding window, the model's own mask hides those that are too old.
    """

    def __init__(self, past: tuple[Tensor, Tensor] | None = None, index: Tensor | None = None) -> None:
        super().__init__()
        self.index, self.is_compileable, self.is_initialized = index, index is not None, past is not None
        self.keys, self.values = past or (None, None)
        self.new: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.new = keys, values = key_states, value_states
        if self.index is not None:
            assert self.keys is not None and self.values is not None
            here = (torch.arange(int(self.keys.shape[2]), device=keys.device) == self.index)[:, None]
            keys, values = torch.where(here, keys, self.keys), torch.where(here, values, self.values)
        self.keys, self.values = keys, values
        return keys, values

    def get_seq_length(self) -> Any:
        return self.index if self.index is not None else self.keys.shape[2] if self.is_initialized else 0  # type: ignore[union-attr]

    def get_mask_sizes(self, query: Any) -> tuple[Any, int]:
        count = query.shape[0] if isinstance(query, Tensor) and query.dim() else query  # Positions, in some versions.
        return self.keys.shape[2] if self.is_initialized else count, 0  # type: ignore[union-attr]


class _AppendingLayer(_Layer):
    """The past is all of `past`, and the new entry goes after it, as in transformers' own cache."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        self.new = key_states, value_states
        self.keys, self.values = torch.cat([self.keys, key_states], 2), torch.cat([self.values, value_states], 2)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return int(self.keys.shape[2])  # type: ignore[union-attr]

    def get_mask_sizes(self, query: Any) -> tuple[Any, int]:
        return self.get_seq_length() + 1, 0


def _count(groups: Groups) -> int:
    return sum(map(len, groups)) // 2


def _stacked(groups: Groups, layers: Sequence[_Layer]) -> list[Tensor]:
    return [torch.stack([layers[slot // 2].new[slot % 2] for slot in group]) for group in groups]


@dataclass(frozen=True, eq=False)
class _Decoder:
    layout: Layout
    forward: Function

    def logits(self, model: nn.Module, inputs: dict[str, Any], own: list[Any], cross: list[Any]) -> Tensor:
        cache: Any = cache_utils.Cache(layers=own)
        if cross:
            cache = cache_utils.EncoderDecoderCache(cache, cache_utils.Cache(layers=[]))
            cache.cross_attention_cache.layers = cross
            cache.is_updated = {number: layer.is_initialized for number, layer in enumerate(cross)}
        return self.forward(model, **self.layout.arguments(inputs, cache))["logits"]  # type: ignore[no-any-return]


class Prompt(_Decoder):
    def __call__(
        self,
        model: nn.Module,
        ids: Tensor,
        mask: Tensor,
        positions: Tensor | None = None,
        encoded: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The logits, and the keys and values of self-attention and of cross-attention."""
        groups, cross_groups = self.layout.groups, self.layout.cross_groups
        own, cross = ([_Layer() for _ in range(_count(each))] for each in (groups, cross_groups))
        inputs = {"ids": ids, "mask": mask, "positions": positions, "encoded": encoded, "source_mask": source_mask}
        logits, cache = self.logits(model, inputs, own, cross), _stacked(groups, own)
        if logits.dtype != torch.float32 and not cross:
            # Padding on the left attends to nothing, and what a GPU's 16-bit attention gives there is arbitrary.
            has_begun = mask.float().cumsum(1)[:, mask.shape[1] - logits.shape[1] :, None] > 0
            logits = logits.masked_fill(~has_begun, 0)
            cache = [stack.masked_fill(mask[None, :, None, :, None] == 0, 0) for stack in cache]
        return logits, cache, _stacked(cross_groups, cross)


class Step(_Decoder):
    def __call__(
        self,
        model: nn.Module,
        ids: Tensor,
        mask: Tensor,
        index: Tensor,
        cache: Sequence[Tensor],
        cross: Sequence[Tensor],
        positions: Tensor | None = None,
        encoded: Tensor | None = None,
        source_mask: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits of one token at `index`, and its keys and values."""
        groups, length = self.layout.groups, self.layout.length
        pasts = self._pasts(groups, cache)
        own = [_Layer(past, index) for past in pasts]
        if self.layout.aligns_right:  # To the model it looks like padding on the left.
            places = torch.arange(1 - length, 1, device=ids.device) + index
            taken = places.clamp(min=0)
            mask = mask[:, taken] * (places >= 0)
            own = [_AppendingLayer((keys[:, :, taken[:-1]], values[:, :, taken[:-1]])) for keys, values in pasts]
        others = [_Layer(past) for past in self._pasts(self.layout.cross_groups, cross)]
        inputs = {"ids": ids, "mask": mask, "positions": positions, "encoded": encoded, "source_mask": source_mask}
        return self.logits(model, inputs, own, others), _stacked(groups, own)

    def _pasts(self, groups: Groups, stacks: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each layer's values are transposed on their own, which TensorRT fuses into the kernel that reads them."""
        pairs = unstacked(groups, stacks)
        return [(keys, values.transpose(2, 3)) for keys, values in pairs] if self.layout.transposes_values else pairs


@dataclass(frozen=True, eq=False)
class Encoder:
    layout: Layout
    forward: Function

    def __call__(self, model: nn.Module, source: Tensor, mask: Tensor | None = None) -> Tensor:
        given = {self.layout.encoder_input: source, **({} if mask is None else {"attention_mask": mask})}
        return self.forward(model, **given, **(self.layout.encoder_constants or {}))[0]  # type: ignore[no-any-return]
