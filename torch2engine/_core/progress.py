"""The time that each stage and attempt takes, and the line that shows them while a conversion runs."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

log = logging.getLogger("torch2engine")

STAGE_TITLES = {
    "describe": "Running the model",
    "export": "Exporting",
    "cache": "Using the cache",
    "simplify": "Simplifying",
    "rewrite": "Rewriting",
    "precision": "Choosing precision",
    "build": "Building engine",
    "verify": "Verifying",
    "diagnose": "Finding the cause",
    "tune": "Tuning",
    "measure": "Measuring speed",
}
_TICK = 0.5  # Seconds.


class _Bar(tqdm):  # type: ignore[misc,type-arg]
    """By default tqdm starts a thread, and takes a lock that starts a process."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class Display:
    """One line on standard error. A thread redraws it, so that the time moves while a stage is busy."""

    def __init__(self, is_shown: bool) -> None:
        self._parts = dict.fromkeys(("stage", "part", "attempt", "detail"), "")
        form = "torch2engine [{elapsed}] {desc}"
        self._bar = _Bar(bar_format=form, disable=not is_shown, leave=False, file=sys.stderr, dynamic_ncols=True)
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        if is_shown:
            self._ticker.start()

    def show(self, **parts: str) -> dict[str, str]:
        """Changes the stage, the part of the model, the attempt or the detail, and gives what they were."""
        before = {name: self._parts[name] for name in parts}
        self._parts.update(parts)
        if not self._bar.disable:
            self._bar.set_description_str(", ".join(filter(None, self._parts.values())), refresh="stage" in parts)
        return before

    @contextmanager
    def showing(self, **parts: str) -> Iterator[None]:
        before = self.show(**parts)
        try:
            yield
        finally:
            self.show(**before)

    def _tick(self) -> None:
        while not self._closed.wait(_TICK):
            self._bar.refresh()

    def close(self) -> None:
        self._closed.set()
        if self._ticker.is_alive():
            self._ticker.join()
        self._bar.close()


_display: ContextVar[Display | None] = ContextVar("display", default=None)


def _is_watched() -> bool:
    """Whether standard error is a terminal or a Jupyter cell."""
    stream = sys.stderr
    return stream is not None and (type(stream).__module__.startswith("ipykernel") or stream.isatty())


@contextmanager
def progress_display(progress: bool | None) -> Iterator[Display]:
    """The display that is open in this thread, or else a new one. `progress` is the option of that name."""
    if (display := _display.get()) is not None:
        yield display
        return
    display = Display(_is_watched() if progress is None else progress)
    token = _display.set(display)
    try:
        yield display
    finally:
        _display.reset(token)
        display.close()


class Clock:
    """`with clock("export"):` times a stage and shows it. Time in a stage inside another counts for the inner one."""

    def __init__(self, display: Display | None = None) -> None:
        self.seconds: dict[str, float] = {}
        self.attempts: list[dict[str, Any]] = []
        self._display = display or Display(False)
        self._part = ""

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            with self._display.showing(stage=STAGE_TITLES[stage]):
                yield
        finally:
            taken = time.perf_counter() - start - (sum(self.seconds.values()) - counted)
            self.seconds[stage] = self.seconds.get(stage, 0.0) + taken
            log.info("%s: %.1f s", stage, taken)

    @contextmanager
    def converting(self, submodule: str) -> Iterator[None]:
        self._part = submodule
        try:
            with self._display.showing(part=submodule):
                yield
        finally:
            self._part = ""

    def begin_attempt(self) -> float:
        self._display.show(attempt=f"attempt {len(self.attempts) + 1}")
        return time.perf_counter()

    def end_attempt(self, start: float, strategy: str, failure: str) -> None:
        seconds = time.perf_counter() - start
        self.attempts.append({"submodule": self._part, "strategy": strategy, "seconds": seconds, "failure": failure})
