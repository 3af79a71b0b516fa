"""Timing on a GPU: an engine with and without each optimization pass, and a converted module beside its original."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._build.optimizations.catalog import OPTIMIZATIONS
from .._core.progress import log
from .._core.retry import AttemptFailed, Strategy
from .._export.describe import Source
from .._runtime.profile import LayerTime
from .._runtime.pytorch.executors import torch_device
from .._runtime.pytorch.hybrid import private_copy
from .._runtime.pytorch.memory import from_numpy
from ..errors import Error, brief
from ..runtime import EngineModule
from .results import Converted
from .stages import Stages

_WARM_UP = 2
_MOST_CALLS = 20
_ROUND_SECONDS = 0.03
_NOTICEABLE_MS = 0.05
_WORTH_A_CHANGE = 0.99


def milliseconds(call: Callable[[], object], device: torch.device, rounds: int = 3) -> float:
    """For one of several calls in a row: the median over some short rounds."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.current_stream(device).synchronize()
        return (time.perf_counter() - start) / count

    seconds(_WARM_UP)
    count = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / seconds(1))))
    return 1000 * statistics.median(seconds(count) for _ in range(rounds))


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


def time_both(module: EngineModule, source: Source) -> dict[str, float]:
    """Milliseconds on the example, both on the module's GPU. Empty if the original does not run there."""
    if source.model is None:
        return {}
    reference, device = source.torch_reference, module.device
    runner = reference.gpu_copy or reference.own
    tensors = runner.tensors(source.verifier.calls[0])
    try:
        is_there = runner.device.type == "cuda"
        model = runner.model if is_there else private_copy(runner.model, device)
        tensors = tensors if is_there else [tensor.to(device) for tensor in tensors]
        call = source.signature.call(tensors)

        def timed(function: Callable[..., object]) -> Callable[[], object]:
            signature = source.signature
            return lambda: signature.run(function, signature.call(tensors) if signature.changes else call)

        with _at_full_speed(reference.is_random, device):
            theirs = milliseconds(timed(model), runner.device if is_there else device)
    except (RuntimeError, TypeError, Error) as error:
        log.info("The original was not timed: %s", brief(error))
        return {}
    finally:
        reference.own.restore()
    with _at_full_speed(reference.is_random, device):
        return {"PyTorch": theirs, "converted": milliseconds(timed(module), device)}


@contextmanager
def _at_full_speed(is_random: bool, device: torch.device) -> Iterator[None]:
    """Private generators slow every operator, so a random model is timed on torch's own, which are then set back."""
    with _disable_current_modes(), torch.random.fork_rng([device], enabled=is_random):
        yield


def slowdown(module: EngineModule, source: Source) -> str:
    """A sentence, if the module is noticeably slower than its original."""
    times = module.report.milliseconds
    if not times or times["converted"] < max(1.1 * times["PyTorch"], times["PyTorch"] + _NOTICEABLE_MS):
        return ""
    layers: Sequence[LayerTime] = module._layer_times(source.torch_reference.own.tensors(source.verifier.calls[0]))
    slowest = "; ".join(map(str, sorted(layers, key=lambda layer: -layer.milliseconds)[:3]))
    return (
        f"The converted model is slower than PyTorch on the example: {times['converted']:.3g} ms against "
        f"{times['PyTorch']:.3g} ms. Its slowest layers: {slowest}. profile() lists them all."
    )
