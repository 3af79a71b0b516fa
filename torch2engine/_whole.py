"""A model, or one of its submodules, as one verified engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from . import _cuda
from ._arrays import Array, StoredArray
from ._calls.contract import Contract
from ._clock import Clock, log
from ._engine import Engine
from ._execution.on_onnxruntime import OnnxRuntimeExecutor
from ._execution.on_tensorrt import TensorRTExecutor
from ._graph.checks import seal_checks
from ._graph.element_types import precision_of
from ._graph.graph import Graph
from ._options import Options
from ._program import Part, Reference
from ._report import Report
from ._setbacks import Setback, wrong_result
from ._source import Source
from ._spool import Spool
from ._tensorrt import Flavour
from ._verify.blame import ONNXSIM, REWRITE
from ._verify.judge import Findings, Judge, MismatchError, Run
from ._verify.minimum import lower_minimum
from ._verify.original import OriginalFailedError
from ._verify.probes import made_up_call
from .build import compile_graph, prepare, settings_for
from .errors import EnvironmentProblem, ExportError, VerificationError
from .export import Candidate, first_that_works
from .runtime import Executor, executor_for, on_arrays


@dataclass(frozen=True)
class Target:
    """`gpu` is None where calls run on ONNX Runtime, and `flavour` where no engine is built."""

    gpu: int | None
    flavour: Flavour | None

    def __str__(self) -> str:
        return "ONNX Runtime (CPU)" if self.gpu is None else _cuda.describe(self.gpu)


@dataclass(frozen=True)
class Converted:
    part: Part
    executor: Executor
    report: Report


def convert_whole(source: Source, target: Target, options: Options, clock: Clock) -> Converted:
    def finish(candidate: Candidate) -> Converted:
        attempt = _Attempt(source, candidate, target, options, clock)
        has_tf32 = target.gpu is not None and precision_of(candidate.graph) == "float32"
        if has_tf32 and "NonMaxSuppression" in candidate.graph.operators:
            return replace(attempt, tf32=False, notes=("TF32 is off, as its rounding changes what NMS keeps.",)).run()
        try:
            return attempt.run()
        except Setback as setback:
            if not (has_tf32 and setback.is_rounding):
                raise
            return replace(attempt, tf32=False, notes=(f"TF32 is off, as it did not verify. {setback}",)).run()

    return first_that_works(source, options, clock, finish)


def _less_lowered(graph: Graph, seen: Contract) -> Graph:
    """Back to the smallest sizes seen: first on all axes but batch axes, which matter most, and then on those too."""
    leading = {spec.shape[0] for spec in seen.inputs if spec.shape}
    pairs = zip(graph.contract.profiles, seen.profiles, strict=True)
    partly = tuple({axis: (now if axis in leading else first)[axis] for axis in now} for now, first in pairs)
    return graph.with_contract(profiles=seen.profiles if partly == graph.contract.profiles else partly)


@dataclass(frozen=True)
class _Attempt:
    source: Source
    candidate: Candidate
    target: Target
    options: Options
    clock: Clock
    tf32: bool = True
    notes: tuple[str, ...] = ()

    def run(self) -> Converted:
        source, attempt = self.source, self
        with self.clock("rewrite"):
            graph = prepare(self.candidate.graph, self.target.flavour, source.judge.calls, self.options, self.tf32)
        with self.clock("verify"):
            lowered = lower_minimum(graph, source.judge, source.open_minimum)
        while True:
            try:
                return attempt.build_and_verify(seal_checks(lowered))
            except Setback as setback:
                log.info("An attempt failed in the step %s: %s", setback.step, setback)
                if (
                    lowered.contract.profiles == graph.contract.profiles
                    or setback.on_sample
                    or setback.step == "timeout"
                ):
                    raise
                # ONNX Runtime took the smaller sizes, but TensorRT may not, and some in between may fail.
                lowered = _less_lowered(lowered, graph.contract)
                note = f"Some axes start at the smallest size seen, as the engine failed from 1. {setback}"
                attempt = replace(self, notes=(*self.notes, note))

    def build_and_verify(self, graph: Graph) -> Converted:
        try:
            with self.clock("build"):
                part, executor = self._start(graph)
        except Setback as refusal:
            if refusal.step != "timeout" and self.options.verify:
                self._rule_out_a_wrong_graph(graph)
            raise
        with self.clock("verify"):
            findings = self._verify(on_arrays(executor), part.graph, self.target.gpu is not None)
            if isinstance(executor, TensorRTExecutor):
                executor.reset()  # The probes' shapes must not keep the places for CUDA graphs.
            part = replace(part, reference=_reference(self.source.judge, part.graph))
        return Converted(part, executor, self._report(part.graph, part.engine, findings))

    def _start(self, graph: Graph) -> tuple[Part, Executor]:
        target, options, engine = self.target, self.options, None
        if target.flavour is not None:
            settings = replace(settings_for(target.flavour, target.gpu, options), tf32=self.tf32)
            engine = compile_graph(graph, settings, self.source.judge.calls)
        part = Part("", self.source.signature, graph if engine is None else engine.graph, engine)
        return part, executor_for(part, target.gpu, options.cuda_graphs, options.plugin_paths)

    def _verify(self, run: Run, graph: Graph, on_gpu: bool) -> Findings | None:
        judge = self.source.judge
        try:
            if self.options.verify:
                return judge.verify(run, graph, on_gpu)
            for call in judge.calls[: judge.samples]:  # Results go unjudged, but a graph must take its own samples.
                judge.require_accepted(run, call, graph.contract)
        except MismatchError as mismatch:
            build = (lambda opened: on_arrays(self._start(opened)[1])) if on_gpu else None
            raise wrong_result(mismatch, {**self.candidate.steps, REWRITE: graph}, judge, build) from None
        except EnvironmentProblem as problem:
            if on_gpu:
                raise
            raise Setback.of(ExportError(f"The graph cannot be verified without a GPU. {problem}")) from problem
        return None

    def _rule_out_a_wrong_graph(self, graph: Graph) -> None:
        """A frozen axis shows in TensorRT as an impossible profile. Running the graph names the real cause."""
        try:
            with self.clock("verify"):
                self._verify(OnnxRuntimeExecutor(graph).run_arrays, graph, on_gpu=False)
        except VerificationError:
            return  # Nothing could be compared.
        except Setback as setback:
            if setback.kind is VerificationError:
                raise

    def _report(self, graph: Graph, engine: Engine | None, findings: Findings | None) -> Report:
        contract = graph.contract
        report = Report(
            exporter=self.candidate.exporter,
            opset=graph.opset,
            simplified=ONNXSIM in self.candidate.steps,
            precision=precision_of(graph),
            inputs=[str(spec) for spec in contract.inputs],
            profiles=contract.profiles,
            built_with=engine.built_with if engine else None,
            rewrites=graph.rewrites,
            conditions=[*map(str, contract.conditions), *dict.fromkeys(check.message for check in contract.checks)],
            notes=self.candidate.notes + self.notes,
        )
        return with_findings(report, findings, self.source.judge, self.target)


def with_findings(report: Report, findings: Findings | None, judge: Judge, target: Target) -> Report:
    if findings is None:
        return replace(report, unchecked=["everything, as verify=False"])
    untried = ["the TensorRT engine itself, as there is no GPU"] if target.gpu is None and target.flavour else []
    return replace(
        report,
        verified_on=str(target),
        verified_against=judge.original.name,
        tolerance=findings.tolerance,
        errors=findings.errors,
        checked=findings.checked,
        unchecked=findings.unchecked + untried,
        notes=[*report.notes, *findings.notes],
    )


def _reference(judge: Judge, graph: Graph) -> Reference | None:
    """For checking an engine that is rebuilt from a saved file. The user's samples never go into one."""
    smallest = min(judge.calls, key=lambda call: sum(array.size for array in call) or float("inf"))
    inputs: Sequence[Array] = made_up_call(graph.contract, graph.contract.sizes_of(smallest), like=smallest)
    if judge.original.is_random:
        return None
    try:
        outputs = judge.original.run(inputs)
    except OriginalFailedError:
        return None
    spool = Spool()
    return Reference(*([StoredArray.of(array, spool) for array in side] for side in (inputs, outputs)))
