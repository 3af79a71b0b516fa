"""The stages that export and simplify. Each runs once for its arguments, however many attempts need it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .._core.graph.graph import Graph
from .._core.graph.guards import frozen_values, resolve_guards
from .._core.graph.normalize import at_opset
from .._core.options import Options
from .._core.progress import Clock
from .._core.retry import AttemptFailed, Budget, Failure, memoised
from .._verify.diagnose import EXPORT, ONNXSIM
from ..errors import Blocker, ExportError
from .describe import Source
from .job import NotApplicableError
from .simplify import simplified


@dataclass(frozen=True, eq=False)
class Simplified:
    """`steps` has the graph as each step left it."""

    steps: Mapping[str, Graph]

    @property
    def graph(self) -> Graph:
        return list(self.steps.values())[-1]


class ExportStages:
    def __init__(self, source: Source, options: Options, budget: Budget, clock: Clock) -> None:
        self.source, self.options, self.budget, self.clock = source, options, budget, clock
        self._memo = source.memo

    @memoised
    def export(self, exporter: str) -> Graph:
        try:
            with self.clock("export"):
                return exported(self.source, exporter, self.options, self.budget.limit(self.source.export_limit))
        except ExportError as error:
            kind = Failure.NOT_APPLICABLE if isinstance(error, NotApplicableError) else Failure.EXPORT
            raise AttemptFailed.of(kind, error) from None

    @memoised
    def simplify(self, graph: Graph, with_onnxsim: bool) -> Simplified:
        with self.clock("simplify"):
            if not with_onnxsim:
                return Simplified({EXPORT: resolve_guards(graph)})
            try:
                return Simplified({EXPORT: graph, ONNXSIM: resolve_guards(simplified(graph, self.budget.limit(None)))})
            except ExportError as error:
                raise AttemptFailed.of(Failure.ONNXSIM, error) from None


def exported(source: Source, exporter: str, options: Options, time_limit: float | None) -> Graph:
    graph = source.exporters[exporter](time_limit)
    graph = graph if options.opset is None else at_opset(graph, options.opset)
    _refuse_frozen_values(graph)
    return graph


def _refuse_frozen_values(graph: Graph) -> None:
    remedy = (
        "Keep it in a tensor, or use .item() only for arithmetic and sizes. If it ends a loop, write the "
        "loop so that torch.jit.script can compile it."
    )
    blockers = [Blocker("Python value", guard.message, remedy, guard.submodule) for guard in frozen_values(graph)]
    if blockers:
        raise ExportError(
            "Tracing would freeze values that depend on the input, so the engine would always use the example's:",
            list(dict.fromkeys(blockers)),
        )
