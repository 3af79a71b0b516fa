"""The exporters, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Callable

from .._core.graph.graph import Graph
from .job import ExportJob
from .torchscript import exporter as torchscript

KEEPING_NUMBERS = "torchscript (numbers kept)"


def exporters_for(wanted: str) -> dict[str, Callable[[ExportJob], Graph]]:
    """By name, those that the `exporter` option allows."""
    known = {
        "torchscript": torchscript.export,
        "torchscript (scripted)": torchscript.export_scripted,
        KEEPING_NUMBERS: torchscript.export_keeping_numbers,
        "dynamo": _dynamo_export,
    }
    wanted = "dynamo" if wanted == "auto" and not torchscript.is_available() else wanted
    return {name: export for name, export in known.items() if wanted == "auto" or name.startswith(wanted)}


def _dynamo_export(job: ExportJob) -> Graph:
    from .dynamo import exporter  # It takes seconds to import, and is often not needed.

    return exporter.export(job)
