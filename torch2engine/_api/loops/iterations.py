"""The tensors on which a loop's step is replayed. The host looks at the stop tests only after several steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._core.calls import structure
from ...errors import InputError
from ...runtime import EngineModule
from .step import Outcome

STEPS_BETWEEN_LOOKS = 32


class _Output(int):
    """Stands for the engine's output of this number."""


def _outputs(value: Any) -> list[_Output]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, _Output)]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


class Iterations:
    """Each step's results go into one row of bytes, so that any number of them takes the same few kernels.

    A step after the one that stops the loop only fills a row that nobody reads.
    """

    def __init__(self, module: EngineModule, tensors: Sequence[Tensor], wanted: Sequence[str]) -> None:
        signature, self._device = module._signature, module.device
        stop, values, self._appended = structure.assemble(signature.result, map(_Output, itertools.count()))
        self._wanted = {name: values[name] for name in wanted}
        self._state = _outputs([values[name] for name in signature.arguments["state"].keys])
        self._recorded = _outputs([stop, self._appended, self._wanted])
        with torch.inference_mode(False):  # A later call may write them outside that mode.
            self._tensors = [torch.empty(each.shape, dtype=each.dtype, device=self._device) for each in tensors]
            self._index = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._layout: list[tuple[torch.Size, torch.dtype]] = []
        self.replay = module._replay(self._tensors)

    def run(self, tensors: Sequence[Tensor], most: int | None, interval: int, device: torch.device) -> Outcome:
        for own, given in zip(self._tensors, tensors, strict=True):
            own.copy_(given)
        tables, done, stop = [], 0, 0
        while not stop and done != most:
            count = interval if most is None else min(interval, most - done)
            self._index.zero_()
            for _ in range(count):
                self.replay(self._advance)
            rows = self._rows[:count, : self._appended_end].clone()
            flags = rows[:, 0].to("cpu", non_blocking=True)
            self.replay.finish()  # That waits for the flags too.
            stops = enumerate(flags.tolist(), 1)
            count, stop = next(((number, stop) for number, stop in stops if stop), (count, 0))
            tables.append(rows[:count])
            done += count
        table, last = torch.cat(tables).to(device), self._rows[count - 1 : count].to(device)
        columns = {each: self._column(table, each).unbind() for each in _outputs(self._appended)}
        values = tree_map_only(_Output, lambda each: self._column(last, each)[0], self._wanted)
        by_append = (
            columns[each] if isinstance(each, _Output) else [_filled(each, columns, step) for step in range(done)]
            for each in self._appended
        )
        return Outcome(stop, values, list(zip(*by_append, strict=True)) or [()] * done)

    def _advance(self, outputs: Sequence[Tensor]) -> None:
        layout, state = [(each.shape, each.dtype) for each in outputs], self._tensors[: len(self._state)]
        if not self._layout:
            self._allocate(outputs)
        if layout != self._layout or [layout[each] for each in self._state] != [(t.shape, t.dtype) for t in state]:
            raise InputError("The sizes of its tensors change from one iteration to the next.")
        torch.cat([_bytes(outputs[each]) for each in self._recorded], out=self._row[0])
        self._rows.index_copy_(0, self._index, self._row)
        self._index.add_(1)
        torch._foreach_copy_(list(map(_bytes, state)), [_bytes(outputs[each]) for each in self._state])

    def _allocate(self, outputs: Sequence[Tensor]) -> None:
        """At the first step, which is not yet captured."""
        ends = list(itertools.accumulate((outputs[each].nbytes for each in self._recorded), initial=0))
        self._places = dict(zip(self._recorded, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
        self._appended_end = ends[1 + len(_outputs(self._appended))]
        with torch.inference_mode(False):
            self._row = torch.empty(1, ends[-1], dtype=torch.uint8, device=self._device)
            self._rows = torch.empty(STEPS_BETWEEN_LOOKS, ends[-1], dtype=torch.uint8, device=self._device)
        self._layout = [(each.shape, each.dtype) for each in outputs]

    def _column(self, table: Tensor, output: _Output) -> Tensor:
        shape, dtype = self._layout[output]
        column = torch.empty(len(table), *shape, dtype=dtype, device=table.device)
        part = table[:, self._places[output]]
        _bytes(column).view(part.shape).copy_(part)
        return column


def _filled(value: Any, columns: dict[_Output, tuple[Tensor, ...]], step: int) -> Any:
    return tree_map_only(_Output, lambda each: columns[each][step], value)
