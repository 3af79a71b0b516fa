"""From the flags of `build` and `check` to the options of a conversion."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from .._core.graph.graph import Graph
from ..errors import InputError
from . import trtexec
from .shapes import profiles_of


def shared_options(arguments: argparse.Namespace, graph: Callable[[], Graph]) -> dict[str, Any]:
    """Those of both commands. `graph` reads the model, which only some flags need."""
    return {
        "profiles": profiles_of(arguments, lambda: [spec.name for spec in graph().engine_spec.inputs]),
        "workspace": arguments.workspace and max(1, round(arguments.workspace * 2**20)),
        "timeout": arguments.timeout,
        "max_loop_steps": arguments.max_loop_steps,
        "max_items": arguments.max_items,
        "plugins": arguments.plugins,
        "device": arguments.device,
    }


def build_options(arguments: argparse.Namespace, graph: Callable[[], Graph]) -> tuple[dict[str, Any], list[str]]:
    """Those of `build`, and notes on where they differ from what the flags ask for."""
    options = shared_options(arguments, graph)
    if arguments.memPoolSize is not None:
        if arguments.workspace is not None:
            raise InputError("--workspace and --memPoolSize set the same limit. Leave one out.")
        options["workspace"] = trtexec.workspace_bytes(arguments.memPoolSize)
    for side in ("input", "output"):
        if text := getattr(arguments, f"{side}IOFormats"):
            dtypes = {spec.name: spec.dtype for spec in getattr(graph().engine_spec, f"{side}s")}
            trtexec.require_own_formats(f"--{side}IOFormats", text, dtypes)
    precision, notes = trtexec.choose_precision(
        arguments.precisions, bool(arguments.samples), lambda: "DequantizeLinear" in graph().operators
    )
    options.update(
        precision=precision,
        builder_config=trtexec.builder_config(arguments),
        verify=not arguments.no_verify,
        tolerance=arguments.tolerance,
        tune=arguments.tune,
        cache=not arguments.no_cache,
        time_budget=arguments.time_budget,
    )
    return options, notes
