"""Dropping the exporters' warnings and log records, in the exporting thread only."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

_EXPORTERS_LOGGERS = ("torch", "onnxscript", "onnx_ir")


class _ThisThread:
    """Takes the place of the pattern in a warnings filter. It matches what one thread warns of, and keeps the text."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        if threading.get_ident() != self._thread:
            return False
        self.messages.append(message)
        return True


@contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Collects this thread's warnings instead of showing them. `warnings.catch_warnings` would take every thread's."""
    pattern = _ThisThread()
    entry: Any = ("ignore", pattern, Warning, None, 0)
    filters: Any = warnings.filters
    try:
        filters.insert(0, entry)
        getattr(warnings, "_filters_mutated", lambda: None)()  # Or a warning that was shown once would be skipped.
        yield pattern.messages
    finally:
        for each in (filters, cast(Any, warnings.filters)):
            with suppress(ValueError):
                each.remove(entry)


@contextmanager
def quiet() -> Iterator[None]:
    """Drops this thread's warnings, and what it logs through the loggers that torch and onnxscript have so far."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    loggers = [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if name.partition(".")[0] in _EXPORTERS_LOGGERS and isinstance(logger, logging.Logger)
    ]
    # A logger that an import adds meanwhile has no filter, but writes through its parents' handlers.
    filtered: list[logging.Filterer] = [*loggers, *(handler for logger in loggers for handler in logger.handlers)]
    try:
        for each in filtered:
            each.addFilter(from_another_thread)
        with captured_warnings():
            yield
    finally:
        for each in filtered:
            each.removeFilter(from_another_thread)
