"""Keeping with an error what its report needs: the model's outline, and how far the conversion came."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from .._core.progress import Clock
from .._core.report.snapshot import FailureSnapshot, GraphSnapshot, Interface
from .._export.describe import Source
from ..errors import Error


def classes_of(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    return {path: type(module).__name__ for path, module in modules.items()}


def outline_of(modules: Mapping[str, nn.Module]) -> FailureSnapshot:
    parameters = {
        path: sum(each.numel() for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each))
        for path, module in modules.items()
    }
    return FailureSnapshot(classes=classes_of(modules), parameters=parameters)


@contextmanager
def reporting_failure(source: Source, clock: Clock) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if source.model is not None:
            outline = outline_of(dict(source.model.named_modules()))
        else:
            outline = FailureSnapshot(graph=GraphSnapshot.of_graph(source.graph) if source.graph else None)
        interface = Interface.of(source.signature, source.engine_spec)
        error._snapshot = replace(outline, interface=interface, seconds=clock.seconds, attempts=clock.attempts)
        raise
