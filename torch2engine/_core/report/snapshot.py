"""What a report's page needs beyond the report's own fields. None of it holds an engine, a weight or the model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...errors import Error
from ..calls import structure
from ..progress import log

if TYPE_CHECKING:
    import onnx

    from ..calls.signature import Signature
    from ..calls.spec import EngineSpec
    from ..graph.graph import Graph, RewriteSite
    from ..program import Part, Program
    from .report import Report

# For each part by its path, the engine's layers: the names of the nodes in a layer, and its milliseconds.
Times = Mapping[str, Sequence[tuple[Sequence[str], float]]]


@dataclass(frozen=True)
class Interface:
    """`arguments` has each argument's name, the names of its tensors, and how it looks if it has none."""

    engine_spec: EngineSpec
    arguments: Sequence[tuple[str, Sequence[str], str]]

    @classmethod
    def of(cls, signature: Signature, engine_spec: EngineSpec) -> Interface:
        trees = signature.arguments.items()
        return cls(engine_spec, [(name, tree.tensor_names, structure.sketch(tree)) for name, tree in trees])


@dataclass(frozen=True)
class GraphSnapshot:
    """A graph without its weights. `plan_bytes` is the size of its engine, where one was built."""

    path: str
    skeleton: onnx.ModelProto
    interface: Interface
    rewrite_sites: Sequence[RewriteSite] = ()
    plan_bytes: int | None = None
    output_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @classmethod
    def of_part(cls, part: Part) -> GraphSnapshot:
        graph, engine = part.graph, part.engine
        built = (engine.stored_plan.size, engine.info.output_shapes) if engine else (None, {})
        return cls(part.path, graph.skeleton, Interface.of(part.signature, graph.engine_spec), graph.sites, *built)

    @classmethod
    def of_graph(cls, graph: Graph) -> GraphSnapshot:
        arguments = [(spec.name, [spec.name], "tensor") for spec in graph.engine_spec.inputs]
        return cls("", graph.skeleton, Interface(graph.engine_spec, arguments))


class Timer:
    """Times a module's layers when a page first asks, if the module still exists. A copy has only what was timed."""

    def __init__(self, measure: Callable[[], Times]) -> None:
        self._measure: weakref.WeakMethod[Callable[[], Times]] | None = weakref.WeakMethod(measure)
        self._times: Times = {}

    def __call__(self) -> Times:
        if not self._times and self._measure is not None and (measure := self._measure()) is not None:
            try:
                self._times = measure()
            except (Error, RuntimeError, LookupError, ValueError) as error:  # A model may refuse synthetic inputs.
                log.info("The layers were not timed: %s", error)
        return self._times

    def __getstate__(self) -> dict[str, Any]:
        return {"_measure": None, "_times": self._times}


@dataclass(frozen=True)
class Snapshot:
    """The conversion of one kind of call. `classes` and `shares` are as in `Program` and `Host`.

    `backend` is what runs the calls, or "" for a file that is only being read.
    """

    report: Report
    interface: Interface
    graphs: Sequence[GraphSnapshot]
    classes: Mapping[str, str]
    shares: Mapping[str, float] | None  # None where the whole model is one graph.
    is_loaded: bool
    backend: str = ""
    timer: Timer | None = None

    @classmethod
    def of(cls, program: Program, backend: str = "", timer: Timer | None = None) -> Snapshot:
        return cls(
            program.report,
            Interface.of(program.signature, program.engine_spec),
            list(map(GraphSnapshot.of_part, program.parts)),
            program.classes,
            program.host.shares if program.host else None,
            bool(program.checksum),
            backend,
            timer,
        )


@dataclass(frozen=True)
class ProgramSnapshot:
    """The class of each module in a program, and the conversions of each part, by the part's name."""

    classes: Mapping[str, str]
    parts: Mapping[str, Sequence[Snapshot]]


@dataclass(frozen=True)
class FailureSnapshot:
    """How far a failed conversion came. A module has `classes` and its own `parameters` by path, a file a `graph`."""

    interface: Interface | None = None
    classes: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, int] = field(default_factory=dict)
    graph: GraphSnapshot | None = None
    seconds: Mapping[str, float] = field(default_factory=dict)
    attempts: Sequence[Mapping[str, Any]] = ()
    left_in_torch: Sequence[Mapping[str, str]] = ()
