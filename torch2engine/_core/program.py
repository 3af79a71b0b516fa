"""A converted model as plain data: what a file holds, and what a runtime is made from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .arrays import Calls, StoredArray
from .calls.kinds import State
from .calls.signature import Signature
from .calls.spec import EngineSpec, TensorSpec
from .engine import Engine
from .graph.graph import Graph
from .options import Options
from .report.report import Report
from .report.snapshot import Snapshot, Timer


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
    """The model that calls the parts, where some of it stayed in PyTorch. `on_cpu` names inputs that it wants there.

    `shares` has the share of the example's work in each part, and in each module that stayed, its parts included.
    """

    signature: Signature
    engine_spec: EngineSpec
    on_cpu: tuple[str, ...]
    state: Mapping[str, StoredArray]
    shares: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """`layout` has the type and shape of each of the model's tensors, where it can be refitted.

    `checksum` identifies the file that the program came from. `site` has the path of a module and the name of its
    method, where that is not the model's own call. `others` are the programs for other kinds of call, or other sites.
    `attributes` are the model's public ones. `target` and `reads` describe what `accelerate` was given.
    `classes` has the name of each submodule's class by its path, for the report's page.
    """

    parts: Sequence[Part]
    report: Report
    cuda_graphs: bool = True
    host: Host | None = None
    layout: Mapping[str, str] | None = None
    checksum: str = ""
    site: tuple[str, str] | None = None
    others: Sequence[Program] = ()
    state: State | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    target: Mapping[str, Any] | None = None
    reads: Mapping[str, Any] | None = None
    classes: Mapping[str, str] = field(default_factory=dict)

    @property
    def kinds(self) -> list[Program]:
        """This program and the others, each by itself."""
        return [replace(self, others=(), state=None, target=None), *self.others]

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Those that a caller gives, for the first kind of call."""
        specs = self.engine_spec.inputs
        return tuple(s for s in specs if self.state is None or s.name.partition(".")[0] != self.state.argument)

    def whole_report(self, backend: str = "", timers: Sequence[Timer | None] = ()) -> Report:
        """For all kinds of call, with what its page needs. `timers` has one for each kind."""
        snapshots = [Snapshot.of(each, backend, timer) for each, timer in itertools.zip_longest(self.kinds, timers)]
        if not self.others and self.state is None:
            return self.report._with(snapshots)
        notes = [f"The state in {', '.join(self.state.attributes)} is carried from call to call."] if self.state else []
        return Report.of_kinds({str(each.signature): each.report for each in self.kinds}, notes)._with(snapshots)

    @property
    def is_random(self) -> bool:
        return any(part.graph.is_random for part in self.parts)

    @property
    def signature(self) -> Signature:
        return (self.host or self.parts[0]).signature

    @property
    def engine_spec(self) -> EngineSpec:
        return (self.host or self.parts[0].graph).engine_spec


def site_name(path: str, method: str) -> str:
    """How reports name a method of the module at `path`."""
    return path if method in ("__call__", "forward") else f"{path}.{method}".lstrip(".")


@dataclass(frozen=True)
class Constants:
    """The attributes that the model read, checksums of them and of its variables, and the options to export it with."""

    reads: frozenset[Any]
    checksums: Mapping[str, int]
    options: Options


@dataclass(frozen=True)
class Basis:
    """What a refit needs of the conversion: some of its samples, and how it was verified.

    `exported` names the exporter and has a digest of its graph, where the whole model is one.
    """

    samples: Calls = ()
    verify: bool | Callable[[Any, Any], bool] = True
    tolerance: float | None = None
    on_cpu: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    exported: str = ""
    constants: Constants | None = None
