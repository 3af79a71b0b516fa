"""The progress bar."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..._core.child import Message, Send
from ..._core.clock import log


class _Bar(tqdm):  # type: ignore[misc,type-arg]
    """By default tqdm starts a thread, and takes a lock that starts a process."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


@contextmanager
def progress_bar(progress: bool | None) -> Iterator[Send]:
    """Gives a listener for the builder's events. It shows the innermost phase that is under way."""
    phases: dict[str, tuple[int, int]] = {}
    hidden = None if progress is None else not progress
    with _Bar(desc="Building engine", total=1, disable=hidden, leave=False, file=sys.stderr, unit="step") as bar:

        def listen(event: Message) -> None:
            if "log" in event:
                log.debug("TensorRT: %s", event["log"])
            elif "steps" in event:
                phases[event["phase"]] = (0, event["steps"])
            elif "done" in event and event["phase"] in phases:
                phases[event["phase"]] = (event["done"], phases[event["phase"]][1])
            elif "finished" in event:
                phases.pop(event["phase"], None)
            if phases and "phase" in event and not bar.disable:
                name, (bar.n, bar.total) = list(phases.items())[-1]
                bar.set_description(name[:40])

        yield listen
