"""A converted model as plain data: what a file holds, and what a runtime is made from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .arrays import Calls, StoredArray
from .calls.signature import Signature
from .calls.spec import EngineSpec
from .engine import Engine
from .graph.graph import Graph
from .report.report import Report


@dataclass(frozen=True)
class StoredTestCase:
    """Synthetic inputs, and the reference's outputs for them."""

    inputs: Sequence[StoredArray]
    outputs: Sequence[StoredArray]


@dataclass(frozen=True)
class Part:
    """A submodule as one graph. `path` is "" for the whole model, and `engine` is None where none was built."""

    path: str
    signature: Signature
    graph: Graph
    engine: Engine | None
    test_case: StoredTestCase | None = None


@dataclass(frozen=True)
class Host:
    """The model that calls the parts, where some of it stayed in PyTorch. `on_cpu` names inputs that it wants there."""

    signature: Signature
    engine_spec: EngineSpec
    on_cpu: tuple[str, ...]
    state: Mapping[str, StoredArray]


@dataclass(frozen=True)
class Program:
    """`layout` has the type and shape of each of the model's tensors, where it can be refitted.

    `checksum` identifies the file that the program came from.
    """

    parts: Sequence[Part]
    report: Report
    cuda_graphs: bool = True
    host: Host | None = None
    layout: Mapping[str, str] | None = None
    checksum: str = ""

    @property
    def signature(self) -> Signature:
        return (self.host or self.parts[0]).signature

    @property
    def engine_spec(self) -> EngineSpec:
        return (self.host or self.parts[0].graph).engine_spec


@dataclass(frozen=True)
class Basis:
    """What a refit needs of the conversion: some of its samples, and how it was verified.

    `exported` is a digest of the graph, where the whole model is one.
    """

    samples: Calls = ()
    verify: bool | Callable[[Any, Any], bool] = True
    tolerance: float | None = None
    on_cpu: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    exported: str = ""
