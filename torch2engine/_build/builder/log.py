"""Which of the lines that TensorRT logs during a build mean that it has failed."""

from __future__ import annotations

import re
from typing import Any

from ..._core.child import Send

# With no GPU, TensorRT-RTX logs this repeatedly and then builds anyway.
_IRRELEVANT = re.compile(r"cudaError 35|CUDA driver version is insufficient|no CUDA-capable device", re.IGNORECASE)
# After these the engine is built, but fails or is wrong when it runs.
_BROKEN = re.compile(r"not self-consistent|condition .* violated|will fail at runtime", re.IGNORECASE)
_SKIPPED = re.compile(r"Skipping tactic", re.IGNORECASE)


class BuildLog:
    """`logger` is for TensorRT. `errors` has its errors, and the warnings that are as bad. `send` gets every line."""

    def __init__(self, trt: Any, send: Send | None = None) -> None:
        self.errors: list[str] = []
        errors = self.errors

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, text: str) -> None:
                if send:
                    send({"log": text})
                failed = int(severity) <= int(trt.ILogger.ERROR)
                broken = severity == trt.ILogger.WARNING and _BROKEN.search(text)
                if (failed or broken) and not _IRRELEVANT.search(text):
                    errors.append(text)

        self.logger = Logger()

    def forget_failed_tactics(self) -> None:
        """Keeps only the lines that say that a plan is broken. Call it once a search among tactics has given a plan.

        The search logs an error for each tactic that it cannot use, and goes on to the next.
        """
        self.errors[:] = [text for text in self.errors if _BROKEN.search(text) and not _SKIPPED.search(text)]

    def reasons(self) -> list[str]:
        """The errors, with those about single tactics last, as they seldom are the cause of a failure."""
        return sorted(self.errors, key=lambda text: bool(_SKIPPED.search(text)))
