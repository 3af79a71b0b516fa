"""Lets pickles from earlier releases load, although the classes that they name have moved."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# The old module, the new one, and the class.
_MOVED = (
    ("_training.decorator", "_api.training.decorator", "_Forward"),
    ("_options", "_core.options", "Options"),
    ("_calls.call", "_core.calls.call", "Call"),
    ("_calls.contract", "_core.calls.spec", "TensorSpec"),
    ("_report", "_core.report.report", "Report"),
    ("_profile", "_runtime.profile", "LayerTime"),
)


class _OldModule(ModuleType):
    """Imports the new module only when the class is asked for, so that importing the package stays quick."""

    def __getattr__(self, name: str) -> Any:
        for old, new, moved in _MOVED:
            if (f"torch2engine.{old}", moved) == (self.__name__, name):
                return getattr(importlib.import_module(f"torch2engine.{new}"), name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def install() -> None:
    for old, _, _ in _MOVED:
        for name in (old.partition(".")[0], old):
            sys.modules.setdefault(f"torch2engine.{name}", _OldModule(f"torch2engine.{name}"))
