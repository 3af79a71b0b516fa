"""From one exported graph to a verified engine, giving way step by step where that fails."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .._build.optimizations.static_profiles import static_sizes
from .._build.precision.mixed import TYPES, MixedPrecision, Reduced
from .._build.rewrites.form import Rewrite
from .._core.arrays import Array, StoredArray
from .._core.calls.probes import synthetic_call
from .._core.calls.spec import EngineSpec
from .._core.clock import Clock, log
from .._core.comparison import compare_arrays
from .._core.gpu import cuda
from .._core.gpu.tensorrt import TensorRTVariant
from .._core.graph.element_types import precision_of
from .._core.graph.graph import Graph
from .._core.options import Options
from .._core.program import Part, StoredTestCase
from .._core.report.report import Report
from .._core.retry import ONNXSIM, PRECISION, REWRITE, TENSORRT, AttemptFailed
from .._core.storage.spool import Spool, spooled
from .._export.describe import Source
from .._runtime.executor import Executor
from .._runtime.on_onnxruntime import OnnxRuntimeExecutor
from .._runtime.on_tensorrt import TensorRTExecutor
from .._verify.diagnose import wrong_result
from .._verify.minimum import lower_minimum
from .._verify.reference import ReferenceFailedError
from .._verify.verifier import Findings, MismatchError, Run, Verifier
from ..build import compile_graph, finished, rewritten, settings_for
from ..errors import BuildError, EnvironmentProblem, Error, ExportError, VerificationError
from ..export import Candidate
from ..runtime import executor_for, on_arrays


class UnsupportedPrecisionError(BuildError):
    """The model builds, but not in the precision that was asked for."""


@dataclass(frozen=True)
class Target:
    """`gpu` is None where calls run on ONNX Runtime, and `variant` where no engine is built."""

    gpu: int | None
    variant: TensorRTVariant | None

    def __str__(self) -> str:
        return "ONNX Runtime (CPU)" if self.gpu is None else cuda.describe(self.gpu)


@dataclass(frozen=True)
class Converted:
    part: Part
    executor: Executor
    report: Report
    exported: str = ""  # A digest of the graph as exported, without its weights.


@dataclass(frozen=True)
class Attempt:
    """`pins` allows profiles for single shapes. `notes` say why earlier attempts were given up."""

    source: Source
    candidate: Candidate
    target: Target
    options: Options
    clock: Clock
    optimizations: Sequence[Rewrite] = ()
    pins: bool = False
    tf32: bool = True
    notes: tuple[str, ...] = ()

    def noting(self, note: str) -> Attempt:
        return replace(self, notes=(*self.notes, note))

    def rewritten(self) -> Graph:
        with self.clock("rewrite"):
            calls = self.source.verifier.calls
            return rewritten(self.candidate.graph, self.target.variant, calls, self.options, self.optimizations)

    def run(self) -> Converted:
        graph = self.rewritten()
        try:
            return self._from_the_least_sizes(graph)
        except AttemptFailed as failure:
            in_tf32 = self.tf32 and self.options.precision is None and precision_of(graph) == "float32"
            if in_tf32 and failure.is_rounding:
                return replace(self, tf32=False).noting(f"TF32 is off, as it did not verify. {failure}").run()
            is_plain = not self._pinned(graph) and not any(each.name in graph.rewrites for each in self.optimizations)
            if is_plain or failure.step not in (REWRITE, TENSORRT, "build"):
                raise
            plain = replace(self, optimizations=(), pins=False)
            return plain.noting(f"The graph has no speed-ups, as it failed with them. {failure}").run()

    def _pinned(self, graph: Graph) -> tuple[Mapping[str, int], ...]:
        return static_sizes(graph, self.source.verifier.calls, self.options.tune) if self.pins else ()

    def _from_the_least_sizes(self, graph: Graph) -> Converted:
        attempt, seen, options, verifier = self, graph.engine_spec, self.options, self.source.verifier
        with self.clock("verify"):
            graph = lower_minimum(graph, verifier, self.source.open_minimum)
        reducer = None
        if options.precision in TYPES:
            reducer = MixedPrecision(graph, options.precision, verifier.calls, keep_opset=options.opset is not None)
        while True:
            engine_spec = replace(graph.engine_spec, pinned=self._pinned(graph))
            try:
                if reducer is None:
                    return attempt._build_and_verify(Reduced(graph), graph, engine_spec)
                return attempt._reduced(reducer, engine_spec)
            except AttemptFailed as failure:
                log.info("An attempt failed in the step %s: %s", failure.step, failure)
                if engine_spec.profiles == seen.profiles or failure.on_sample or failure.step == "timeout":
                    raise
                # ONNX Runtime took the smaller sizes, but TensorRT may not, and some in between may fail.
                graph = _less_lowered(graph, seen)
                attempt = attempt.noting(
                    f"Some axes start at the smallest size seen, as the engine failed from 1. {failure}"
                )

    def _reduced(self, reducer: MixedPrecision, engine_spec: EngineSpec) -> Converted:
        with self.clock("precision"):
            form = reducer.first()
        try:
            return self._build_and_verify(form, reducer.graph, engine_spec)
        except AttemptFailed as failure:
            if form.share and failure.step == "build":
                return self._after_refusal(reducer, engine_spec, failure)
            if form.share is None or not (failure.step == PRECISION or failure.is_rounding):
                raise
            return self._widened(reducer, engine_spec, failure)

    def _after_refusal(self, reducer: MixedPrecision, engine_spec: EngineSpec, refusal: AttemptFailed) -> Converted:
        self._start(
            self._finished(Reduced(reducer.graph), engine_spec), tf32=True
        )  # Raises if the type is not at fault.
        if not reducer.quantizes:
            try:
                attempt = self.noting(f"Only plain products are in reduced precision, as the build failed. {refusal}")
                return attempt._build_and_verify(reducer.plainest(), reducer.graph, engine_spec)
            except AttemptFailed as failure:
                if failure.step != "build":
                    raise
        assert self.target.variant is not None
        raise UnsupportedPrecisionError(
            f"{self.target.variant.title} builds this model in float32, but not with "
            f"precision={self.options.precision!r}{'' if self.target.gpu is None else f' on {self.target}'}: "
            f"{refusal}. Choose another precision, or another TensorRT."
        )

    def _widened(self, reducer: MixedPrecision, engine_spec: EngineSpec, failure: AttemptFailed) -> Converted:
        """Each wider form must pass the failed trial on ONNX Runtime before it is worth a build."""
        verifier, first = self.source.verifier, failure.mismatch
        assert first is not None
        attempt = self.noting(f"More layers stay in float32, as the first choice did not verify. {failure}")

        def error_of(graph: Graph) -> float:
            try:
                pairs = zip(
                    first.test_input.expected,
                    OnnxRuntimeExecutor(graph).run_arrays(first.test_input.arrays),
                    strict=True,
                )
            except Error:
                return math.inf
            return max(compare_arrays(want, got, math.inf).error for want, got in pairs)

        forms = reducer.wider(error_of)
        while True:
            with self.clock("precision"):
                form, failed = next(forms, None), failure.mismatch
                if form is None or failed is None:
                    raise failure
                try:
                    if form.share:
                        verifier.compare(
                            OnnxRuntimeExecutor(form.graph).run_arrays, failed.test_input, engine_spec, failed.tolerance
                        )
                except MismatchError:
                    continue
            try:
                return attempt._build_and_verify(form, reducer.graph, engine_spec)
            except AttemptFailed as again:
                if not (again.step == PRECISION or again.is_rounding):
                    raise
                failure = again

    def _finished(self, form: Reduced, engine_spec: EngineSpec) -> Graph:
        with self.clock("rewrite"):
            graph, calls = replace(form.graph, engine_spec=engine_spec), self.source.verifier.calls
            return finished(graph, self.target.variant, calls, self.options, self.tf32 and form.allows_tf32)

    def _build_and_verify(self, form: Reduced, unreduced: Graph, engine_spec: EngineSpec) -> Converted:
        graph, tf32 = self._finished(form, engine_spec), self.tf32 and form.allows_tf32
        earlier = {
            **self.candidate.steps,
            **({REWRITE: replace(unreduced, engine_spec=engine_spec)} if form.share else {}),
        }
        step, verifier = PRECISION if form.share else REWRITE, self.source.verifier
        samples = map(engine_spec.sizes_of, verifier.calls[: verifier.samples] if engine_spec.conditions else ())
        if not all(condition.holds(sizes) for sizes in samples for condition in engine_spec.conditions):
            self._rule_out_a_wrong_graph({**earlier, step: graph})  # No build could mend this.
        try:
            with self.clock("build"):
                part = self._start(graph, tf32)
                executor = self._executor(part)
                if isinstance(executor, TensorRTExecutor) and part.engine and part.engine.refittable:
                    executor.take_weights_of(graph)  # RTX takes seconds over a first refit. Verification proves it too.
        except AttemptFailed as refusal:
            if refusal.step != "timeout" and self.options.verify and not form.share:
                self._rule_out_a_wrong_graph({**earlier, step: graph})
            raise
        with self.clock("verify"):
            findings = self._verify(on_arrays(executor), {**earlier, step: part.graph}, self.target.gpu is not None)
            part = replace(part, test_case=_reference(self.source.verifier, part.graph))
            if isinstance(executor, TensorRTExecutor) and part.engine is not None:
                executor.reset()  # The probes' shapes must not keep the places for CUDA graphs.
                part = replace(part, engine=replace(part.engine, kernels=spooled(executor.kernels)))
        return Converted(
            part, executor, with_findings(self._report(part, form), findings, self.source.verifier, self.target)
        )

    def _start(self, graph: Graph, tf32: bool) -> Part:
        target, engine = self.target, None
        if target.variant is not None:
            settings = replace(settings_for(target.variant, target.gpu, self.options), tf32=tf32)
            engine = compile_graph(graph, settings, self.source.verifier.calls)
        return Part("", self.source.signature, graph if engine is None else engine.graph, engine)

    def _executor(self, part: Part) -> Executor:
        return executor_for(part, self.target.gpu, self.options.cuda_graphs, self.options.plugin_paths)

    def _verify(self, run: Run, steps: Mapping[str, Graph], on_gpu: bool) -> Findings | None:
        """`run` computes the last of the steps."""
        verifier, graph = self.source.verifier, list(steps.values())[-1]
        try:
            if self.options.verify:
                return verifier.verify(run, graph, on_gpu)
            for call in verifier.calls[
                : verifier.samples
            ]:  # Results go unjudged, but a graph must take its own samples.
                verifier.require_accepted(run, call, graph.engine_spec)
        except MismatchError as mismatch:
            build = (lambda opened: on_arrays(self._executor(self._start(opened, self.tf32)))) if on_gpu else None
            raise wrong_result(mismatch, steps, verifier, build) from None
        except EnvironmentProblem as problem:
            if on_gpu:
                raise
            raise AttemptFailed.of(ExportError(f"The graph cannot be verified without a GPU. {problem}")) from problem
        return None

    def _rule_out_a_wrong_graph(self, steps: Mapping[str, Graph]) -> None:
        """A frozen axis shows in TensorRT as an impossible profile. Running the graph names the real cause."""
        try:
            with self.clock("verify"):
                self._verify(OnnxRuntimeExecutor(list(steps.values())[-1]).run_arrays, steps, on_gpu=False)
        except VerificationError:
            return  # Nothing could be compared.
        except AttemptFailed as failure:
            if failure.kind is VerificationError:
                raise

    def _report(self, part: Part, form: Reduced) -> Report:
        graph, engine_spec = part.graph, part.graph.engine_spec
        return Report(
            exporter=self.candidate.exporter,
            opset=graph.opset,
            simplified=ONNXSIM in self.candidate.steps,
            precision=precision_of(graph),
            inputs=[str(spec) for spec in engine_spec.inputs],
            profiles=engine_spec.profiles,
            built_with=part.engine.built_with if part.engine else None,
            rewrites=graph.rewrites,
            conditions=[
                *map(str, engine_spec.conditions),
                *dict.fromkeys(guard.message for guard in engine_spec.checks),
            ],
            notes=self.candidate.notes + self.notes,
            reduced_share=form.share,
            kept_in_float32=form.kept,
            static_speed_at=engine_spec.pinned,
        )


def _less_lowered(graph: Graph, seen: EngineSpec) -> Graph:
    """Back to the smallest sizes seen: first on all axes but batch axes, which matter most, and then on those too."""
    leading = {spec.shape[0] for spec in seen.inputs if spec.shape}
    pairs = zip(graph.engine_spec.profiles, seen.profiles, strict=True)
    partly = tuple({axis: (now if axis in leading else first)[axis] for axis in now} for now, first in pairs)
    return graph.with_spec(profiles=seen.profiles if partly == graph.engine_spec.profiles else partly)


def with_findings(report: Report, findings: Findings | None, verifier: Verifier, target: Target) -> Report:
    if findings is None:
        return replace(report, unchecked=["everything, as verify=False"])
    untried = ["the TensorRT engine itself, as there is no GPU"] if target.gpu is None and target.variant else []
    return replace(
        report,
        verified_on=str(target),
        verified_against=verifier.reference.name,
        tolerance=findings.tolerance,
        errors=findings.errors,
        checked=findings.checked,
        unchecked=findings.unchecked + untried,
        notes=[*report.notes, *findings.notes],
    )


def _reference(verifier: Verifier, graph: Graph) -> StoredTestCase | None:
    """For checking an engine that is rebuilt from a saved file. The user's samples never go into one."""
    smallest = min(verifier.calls, key=lambda call: sum(array.size for array in call) or float("inf"))
    inputs: Sequence[Array] = synthetic_call(graph.engine_spec, graph.engine_spec.sizes_of(smallest), like=smallest)
    if verifier.reference.is_random:
        return None
    try:
        outputs = verifier.reference.run(inputs)
    except ReferenceFailedError:
        return None
    spool = Spool()
    return StoredTestCase(*([StoredArray.of(array, spool) for array in side] for side in (inputs, outputs)))
