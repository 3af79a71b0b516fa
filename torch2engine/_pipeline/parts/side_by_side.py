"""Converting several parts at once. Their builds run in parallel, and their Python code takes turns."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ..._core.turns import raise_in, taking_turns

_Result = TypeVar("_Result")
_MOST_AT_ONCE = 6
_HOST_MEMORY, _GPU_MEMORY = 4, 3  # What a conversion needs, as multiples of its weights.
_FOR_A_PROCESS = 1 << 30


def _at_once(sizes: Sequence[int]) -> int:
    """How many of the largest parts fit in the free memory together."""
    has_sysconf = "SC_AVPHYS_PAGES" in getattr(os, "sysconf_names", {})
    free = [(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if has_sysconf else 0, _HOST_MEMORY)]
    free += [(torch.cuda.mem_get_info()[0], _GPU_MEMORY)] if torch.cuda.is_initialized() else []
    largest = sorted(sizes, reverse=True)[: min(_MOST_AT_ONCE, os.cpu_count() or 1)]
    counts = range(len(largest), 1, -1)
    return next((n for n in counts if all(k * sum(largest[:n]) + n * _FOR_A_PROCESS < room for room, k in free)), 1)


def side_by_side(jobs: Sequence[Callable[[], _Result]], sizes: Sequence[int]) -> list[_Result]:
    """`sizes` has the bytes of each job's weights. An exception, or Ctrl-C, stops all the jobs."""
    if (count := _at_once(sizes)) == 1:
        return [job() for job in jobs]
    waiting = sorted(range(len(jobs)), key=sizes.__getitem__)
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    turn, gpu = threading.Lock(), torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def work(finished: threading.Event) -> None:
        try:
            with taking_turns(turn):
                if gpu is not None:
                    torch.cuda.set_device(gpu)
                while waiting and not errors:
                    index = waiting.pop()
                    results[index] = jobs[index]()
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    events = [threading.Event() for _ in range(count)]
    threads = [threading.Thread(target=contextvars.copy_context().run, args=(work, e), daemon=True) for e in events]
    try:
        for thread in threads:
            thread.start()
        while not errors and not all(event.wait(0.1) for event in events):
            pass
    except BaseException as error:
        errors.insert(0, error)
    for thread, finished in zip(threads, events, strict=True):
        if thread.ident is not None and not finished.is_set():
            raise_in(thread.ident, KeyboardInterrupt)
    for thread in threads:
        if thread.ident is not None:
            thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(jobs))]
