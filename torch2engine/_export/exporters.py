"""The exporters, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from .._core.graph.graph import Graph
from ..errors import ExportError, InputError
from .forms.programs import is_exported
from .forms.scripts import Scripted
from .job import ExportJob
from .quiet import quiet

KEEPING_NUMBERS = "torchscript (numbers kept)"
_STEADY_STATE = "torchscript (steady state)"


def exporters_for(
    wanted: str, model: nn.Module, is_steady_state: bool = False
) -> dict[str, Callable[[ExportJob], Graph]]:
    """By name, those that the `exporter` option allows."""
    known = {**_torchscript_exports(isinstance(model, Scripted)), "dynamo": _dynamo_export}
    known = {name: export for name, export in known.items() if (name == _STEADY_STATE) == is_steady_state}
    if isinstance(model, Scripted) or is_exported(model):  # Neither exporter follows the sizes in the other's graphs.
        only = "dynamo" if is_exported(model) else "torchscript"
        if wanted not in ("auto", only):
            raise InputError(f"Only exporter={only!r} takes a model in this form. Leave exporter out.")
        wanted = only
    chosen = {name: export for name, export in known.items() if wanted == "auto" or name.startswith(wanted)}
    if not chosen:
        raise ExportError(
            f"The TorchScript exporter is not available with torch {torch.__version__}. Leave exporter out."
        )
    return chosen


def _torchscript_exports(is_compiled: bool) -> dict[str, Callable[[ExportJob], Graph]]:
    """None once torch drops that exporter, or once its package is removed from this library."""
    try:
        from .torchscript import exporter
    except ModuleNotFoundError as error:
        if not str(error.name).startswith(f"{__package__}.torchscript"):
            raise
        return {}
    if not exporter.is_available():
        return {}
    if is_compiled:
        return {"torchscript": exporter.export_compiled}
    return {
        "torchscript": exporter.export,
        "torchscript (scripted)": exporter.export_scripted,
        KEEPING_NUMBERS: exporter.export_keeping_numbers,
        _STEADY_STATE: exporter.export_steady_state,
    }


def _dynamo_export(job: ExportJob) -> Graph:
    from .dynamo import exporter  # It takes seconds to import, and is often not needed.

    with quiet():  # Again, for the loggers that the import has added.
        return exporter.export(job)
