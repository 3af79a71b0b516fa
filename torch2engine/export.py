"""Step one: from a model to a simplified ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from ._core.calls.axes import DynamicAxes, Profiles
from ._core.clock import Clock
from ._core.graph.graph import Graph
from ._core.graph.guards import frozen_values, resolve_guards
from ._core.graph.normalize import at_opset
from ._core.options import Options
from ._core.retry import EXPORT, ONNXSIM, AttemptFailed, final_error
from ._export.describe import Source, described
from ._export.exporters import KEEPING_NUMBERS
from ._export.job import NotApplicableError
from ._export.simplify import simplified
from ._runtime.on_onnxruntime import OnnxRuntimeExecutor
from ._verify.diagnose import wrong_result
from ._verify.minimum import lower_minimum
from ._verify.verifier import MismatchError, Verifier
from .errors import Blocker, EnvironmentProblem, ExportError, VerificationError

__all__ = ["Graph", "export_onnx"]

_Result = TypeVar("_Result")


def export_onnx(
    model: nn.Module,
    example: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    profiles: Profiles | None = None,
    opset: int | None = None,
    simplify: bool = True,
    exporter: str = "auto",
    verify: bool | Callable[[Any, Any], bool] = True,
    tolerance: float | None = None,
    timeout: float | None = None,
) -> Graph:
    """Exports and simplifies a model, and verifies the graph on ONNX Runtime. The options are those of `convert`."""
    options = Options(
        dynamic_axes=dynamic_axes,
        profiles=profiles,
        opset=opset,
        simplify=simplify,
        exporter=exporter,
        verify=verify,
        tolerance=tolerance,
        timeout=timeout,
    )
    with described(model, example, samples, options) as source:

        def finish(candidate: Candidate) -> Graph:
            graph = lower_minimum(candidate.graph, source.verifier, source.open_minimum)
            try:
                if options.verify:
                    source.verifier.verify(OnnxRuntimeExecutor(graph).run_arrays, _stretched(graph), on_gpu=False)
            except MismatchError as mismatch:
                raise wrong_result(mismatch, candidate.steps, source.verifier) from None
            except EnvironmentProblem as problem:
                raise AttemptFailed.of(
                    ExportError(f"{problem} To export it unverified, pass verify=False.")
                ) from problem
            return graph

        return first_that_works(source, options, Clock(), finish)


def _stretched(graph: Graph) -> Graph:
    """An ONNX file has no profile, so an axis that was seen at one size must prove itself at larger ones."""
    profiles = tuple(
        {axis: (low, opt, 2 * high + 3 if opt == high else high) for axis, (low, opt, high) in profile.items()}
        for profile in graph.engine_spec.profiles
    )
    return graph.with_spec(profiles=profiles)


@dataclass(frozen=True)
class Candidate:
    """`steps` has the graph as each step left it."""

    exporter: str
    steps: Mapping[str, Graph]
    notes: tuple[str, ...] = ()

    @property
    def graph(self) -> Graph:
        return list(self.steps.values())[-1]


def first_that_works(
    source: Source,
    options: Options,
    clock: Clock,
    finish: Callable[[Candidate], _Result],
    recall: Callable[[str, Graph], _Result | None] = lambda exporter, raw: None,
) -> _Result:
    """Hands `finish` each exporter's graph, simplified and then not, until it raises no `AttemptFailed`.

    `recall` sees each graph first, as exported, and may know the result already.
    """
    failures: dict[str, AttemptFailed] = {}
    for exporter in source.exporters:
        if exporter == KEEPING_NUMBERS and failures["torchscript"].step != EXPORT:
            continue
        notes = tuple(f"The {name} exporter's graph was not used: {failure}" for name, failure in failures.items())
        try:
            with clock("export"):
                raw = exported(source, exporter, options)
            if (known := recall(exporter, raw)) is not None:
                return known
            for candidate in _candidates(raw, source, exporter, options, clock):
                try:
                    return finish(replace(candidate, notes=notes + candidate.notes))
                except AttemptFailed as failure:
                    if exporter not in failures or failures[exporter].step == ONNXSIM:
                        failures[exporter] = failure
                    if failure.is_final:
                        break
                    notes += (f"The graph from onnxsim was dropped: {failure}",)
        except NotApplicableError:
            continue
        except ExportError as error:
            failures[exporter] = AttemptFailed.of(error)
        if failures[exporter].step == "timeout":
            break
    raise final_error(failures)


def exported(source: Source, exporter: str, options: Options) -> Graph:
    raw = source.exporters[exporter]()
    raw = raw if options.opset is None else at_opset(raw, options.opset)
    _refuse_frozen_values(raw)
    return raw


def _candidates(raw: Graph, source: Source, exporter: str, options: Options, clock: Clock) -> Iterator[Candidate]:
    notes: tuple[str, ...] = ()
    if options.simplify:
        try:
            with clock("simplify"):
                graph = resolve_guards(simplified(raw))
                if not options.verify:
                    _check_against(raw, graph, source.verifier)
        except (ExportError, VerificationError) as error:
            notes = (f"The graph from onnxsim was dropped: {error.summary}",)
        else:
            yield Candidate(exporter, {EXPORT: raw, ONNXSIM: graph})
    yield Candidate(exporter, {EXPORT: resolve_guards(raw)}, notes)


def _refuse_frozen_values(graph: Graph) -> None:
    remedy = (
        "Keep it in a tensor, or use .item() only for arithmetic and sizes. "
        "Write a loop so that torch.jit.script compiles it."
    )
    blockers = [Blocker("Python value", guard.message, remedy, guard.submodule) for guard in frozen_values(graph)]
    if blockers:
        raise ExportError("Tracing would freeze values that depend on the input:", list(dict.fromkeys(blockers)))


def _check_against(raw: Graph, graph: Graph, verifier: Verifier) -> None:
    """With verification off, nothing later would show that onnxsim went wrong."""
    try:
        verifier.verify(OnnxRuntimeExecutor(graph).run_arrays, graph, on_gpu=False)
    except MismatchError as mismatch:
        if wrong_result(mismatch, {EXPORT: raw, ONNXSIM: graph}, verifier).step == ONNXSIM:
            raise
    except (EnvironmentProblem, VerificationError):
        pass  # ONNX Runtime cannot run it, so there is nothing to compare.
