"""Timing an engine on a GPU with and without each optimization pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from .._build.optimizations.catalog import OPTIMIZATIONS
from .._core.retry import AttemptFailed, Strategy
from .._runtime.pytorch.executors import torch_device
from .._runtime.pytorch.memory import from_numpy
from .._runtime.pytorch.timing import milliseconds
from .results import Converted
from .stages import Stages

_WORTH_A_CHANGE = 0.99


def tuned(best: Converted, strategy: Strategy, attempt: Callable[[Strategy], Converted], stages: Stages) -> Converted:
    """Switches each optimization pass that matches on or off in turn, and keeps the fastest engine on the example."""
    device, notes = torch_device(stages.target.gpu), []
    tensors = [from_numpy(array).to(device) for array in stages.source.verifier.calls[0]]
    simplified = stages.simplify(stages.export(strategy.exporter), strategy.simplify)
    names = [each.name for each in OPTIMIZATIONS]
    matching = stages.rewrite(simplified, replace(strategy, optimize=False, switched=frozenset(names))).graph.rewrites
    for name in (name for name in names if name in matching):
        switched = replace(strategy, switched=strategy.switched | {name})
        try:
            rival = attempt(switched)
        except AttemptFailed as failure:
            notes.append(f"Tuning: {name} could not be switched. {failure}")
            continue
        with stages.clock("tune"):
            runs = [functools.partial(each.executor.start, tensors) for each in (best, rival)]
            before, after = (milliseconds(run, device, 5) for run in runs)
        on, off = (before, after) if name in best.report.rewrites else (after, before)
        notes.append(f"Tuning: {on:.3f} ms with {name}, {off:.3f} ms without.")
        if after < _WORTH_A_CHANGE * before:
            strategy, best = switched, rival
    notes = notes or ["Tuning: no optimization pass matches this graph, so there was nothing to compare."]
    return replace(best, report=replace(best.report, notes=[*best.report.notes, *notes]))
