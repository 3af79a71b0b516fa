"""Timing work that may run on a GPU, and deciding whether an engine is too slow to use."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from ..._core.gpu.tensorrt import is_switched_on

KEEP_VARIABLE = "TORCH2ENGINE_KEEP_SLOW_ENGINES"
_WARM_UP = 2
_MOST_CALLS = 20
_CALLS_UNTIL_REPLAY = 6
_HEAD_START = 10**7  # GPU cycles, in which the host queues the calls.
_ROUND_SECONDS = 0.03
_SLOWER, _NOTICEABLE_MS = 1.1, 1.0
_PROBES, _LONGEST_IDLE_WAIT = 7, 5e-4  # Seconds. An idle GPU answers in a tenth of that, and a time slice is longer.


def now(device: torch.device | None = None) -> float:
    """The time once the device's current stream has finished, or without one, all work on the current GPU."""
    if device is None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif device is not None and device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def seconds(call: Callable[[], object], device: torch.device | None = None, count: int = 1) -> float:
    """For one of `count` calls in a row."""
    start = now(device)
    for _ in range(count):
        call()
    return (now(device) - start) / count


def milliseconds(call: Callable[[], object], device: torch.device, rounds: int = 3) -> float:
    """For one of several calls in a row: the median over some short rounds."""
    seconds(call, device, _WARM_UP)
    count = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / seconds(call, device))))
    return 1000 * statistics.median(seconds(call, device, count) for _ in range(rounds))


def gpu_milliseconds(call: Callable[[], object]) -> float:
    """The GPU's own time for a short call: the least of many, so that the host and other processes add nothing."""
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_MOST_CALLS)]
    for _ in range(_CALLS_UNTIL_REPLAY):
        call()
    torch.cuda._sleep(_HEAD_START)
    for start, end in pairs:
        start.record()
        call()
        end.record()
    pairs[-1][1].synchronize()
    return float(min(start.elapsed_time(end) for start, end in pairs))


def is_busy(device: torch.device) -> bool:
    """Whether other work makes even the smallest kernel wait."""
    probe = torch.empty(1, device=device)
    return statistics.median(seconds(probe.zero_, device) for _ in range(_PROBES)) > _LONGEST_IDLE_WAIT


def is_too_slow(engine_ms: float, pytorch_ms: float, device: torch.device) -> bool:
    """Whether calls that have just taken these times each should run in PyTorch.

    Never on a busy GPU: there each wait for a guard or a size costs an engine the time slices of other processes.
    """
    is_slower = engine_ms > max(_SLOWER * pytorch_ms, pytorch_ms + _NOTICEABLE_MS)
    return is_slower and not is_switched_on(KEEP_VARIABLE) and not is_busy(device)
