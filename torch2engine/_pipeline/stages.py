"""The stages from a simplified graph to a verified engine. Each runs once for its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from .._build.optimizations.catalog import OPTIMIZATIONS, optimizations_for
from .._build.optimizations.static_profiles import static_sizes
from .._build.precision.mixed import TYPES, MixedPrecision, Reduced, in_float32, own_precision
from .._build.precision.ranges import match_ranges
from .._build.rewrites.accumulation import float32_accumulation
from .._build.rewrites.apply import apply_rewrites
from .._build.rewrites.control_flow import both_branches, layers_in_branches
from .._build.rewrites.form import Rewrite, Rewriting
from .._core.graph.analysis import typed
from .._core.graph.element_types import precision_of, reduced_type
from .._core.graph.graph import Graph
from .._core.graph.ranges import Magnitude
from .._core.options import Options
from .._core.program import Part
from .._core.progress import Clock
from .._core.retry import AttemptFailed, Budget, Failure, InUse, Reduce, Strategy, memoised
from .._core.storage.cache import digest
from .._core.storage.spool import spooled
from .._export.describe import Source
from .._export.stages import ExportStages, Simplified
from .._runtime.executor import Executor
from .._runtime.on_tensorrt import TensorRTExecutor
from .._runtime.pytorch.executors import executor_for, on_arrays, repeats_of
from .._verify.attempt import AttemptVerifier
from .._verify.diagnose import PRECISION, REWRITE
from .._verify.minimum import Lowered, lower_minimum
from .._verify.more_sizes import MoreSizes
from .._verify.verifier import Findings, MismatchError, Run
from ..build import compile_graph, finished, rewriting_for, rewritten, settings_for
from ..errors import BuildError, EnvironmentProblem, InputError
from .layer_timing import LayerTimer
from .results import Converted, Target, report_of, stored_test_case, with_findings
from .rounding import Rounding

_WITHOUT_TF32 = "TF32 is off, as its rounding changes what NMS keeps."


@dataclass(frozen=True, eq=False)
class Rewritten:
    """A graph that TensorRT can take, and what it was made from. `precision` is the one still to be set."""

    graph: Graph
    simplified: Simplified
    rewriting: Rewriting
    precision: str | None


@dataclass(frozen=True, eq=False)
class Candidate:
    """All that one attempt builds. `graph` has its precision and its profiles."""

    graph: Graph
    tf32: bool
    rewritten: Rewritten
    reduced: Reduced
    lowered: Lowered
    strategy: Strategy


class Stages(ExportStages):
    """Each raises `AttemptFailed` where another strategy might succeed."""

    def __init__(self, source: Source, target: Target, options: Options, budget: Budget, clock: Clock) -> None:
        super().__init__(source, options, budget, clock)
        self.target = target
        self._failed: dict[str, AttemptFailed] = {}
        self._more_sizes = None if target.gpu is None else MoreSizes()
        self._layer_timer = LayerTimer(target, options)

    def rewrite(self, simplified: Simplified, strategy: Strategy) -> Rewritten:
        """A 16-bit model that has failed as it is goes to float32, and its layers are then reduced again."""
        precision = through = self.options.precision
        if strategy.reduce is Reduce.NOTHING:
            through = "fp32"
        elif strategy.reduce is not Reduce.DEFAULT and (own := own_precision(simplified.graph)):
            precision, through = precision or own, "fp32"
        final = "fp32" if strategy.reduce is Reduce.NOTHING else precision or precision_of(simplified.graph)
        default = optimizations_for(self.target.variant, final)
        chosen = [
            each
            for each in OPTIMIZATIONS
            if (strategy.optimize and each in default) != (each.name in strategy.switched)
        ]
        return self._rewrite(simplified, through, precision, tuple(chosen), strategy.both_branches)

    @memoised
    def _rewrite(
        self,
        simplified: Simplified,
        through: str | None,
        precision: str | None,
        optimizations: tuple[Rewrite, ...],
        branchless: bool,
    ) -> Rewritten:
        with self.clock("rewrite"):
            graph = in_float32(simplified.graph, through)
            rewriting = rewriting_for(graph, self.source.verifier.calls, self.options)
            rewriting = replace(rewriting, is_faster=self._layer_timer.is_faster)
            try:
                graph = apply_rewrites(graph, [both_branches], rewriting) if branchless else graph
                graph = rewritten(graph, self.target.variant, rewriting, optimizations, self.options.refittable)
            except AttemptFailed as failure:
                failure.in_use = InUse(optimizations=bool(optimizations))
                raise
            return Rewritten(graph, simplified, rewriting, precision)

    def set_precision(self, rewritten: Rewritten, strategy: Strategy) -> Reduced:
        if rewritten.precision not in TYPES:
            return Reduced(rewritten.graph)
        misses = strategy.misses if strategy.reduce is Reduce.ACCURATE_OPS else ()
        is_inexact = strategy.reduce is Reduce.NOTHING and strategy.is_inexact
        return self._set_precision(rewritten, strategy.reduce, misses, is_inexact)

    @memoised
    def _set_precision(
        self, rewritten: Rewritten, reduce: Reduce, misses: tuple[MismatchError, ...], is_inexact: bool
    ) -> Reduced:
        with self.clock("precision"):
            mixed = self._mixed(rewritten)
            assert mixed is not None
            try:
                if misses:
                    default = self._set_precision(rewritten, Reduce.DEFAULT, (), False)
                    kept = self._rounding(rewritten, default).least_accurate(misses)
                    if kept is None:  # The same failure again leads straight to float32.
                        raise next(each for each in self._failed.values() if each.mismatch is misses[-1])
                    return mixed.keeping(kept)
                if reduce is Reduce.NOTHING:
                    return mixed.nothing(f"{'verification' if is_inexact else 'the build'} failed without it")
                if reduce is Reduce.PLAIN_OPS:
                    return mixed.plainest()
                return mixed.default() if reduce is Reduce.DEFAULT else mixed.keeping({})
            except (EnvironmentProblem, InputError) as problem:
                if self.source.model is not None and not mixed.quantizes:  # The model itself fails on a sample.
                    raise
                error = BuildError(f"Reduced precision needs the ranges of values, from ONNX Runtime. {problem}")
                raise AttemptFailed.of(Failure.ROUNDING, error, InUse(reduced=True)) from problem

    @memoised
    def _mixed(self, rewritten: Rewritten) -> MixedPrecision | None:
        source, precision = self.source, rewritten.precision
        if precision not in TYPES:
            return None
        recorded = None if source.model is None else source.torch_reference.ranges

        def ranges(graph: Graph) -> Mapping[str, Magnitude]:
            assert recorded is not None
            source.verifier.run_samples(source.engine_spec)
            return match_ranges(rewritten.simplified.graph, graph, rewritten.rewriting, recorded, source.verifier.calls)

        find_ranges = None if recorded is None else ranges
        return MixedPrecision(rewritten.graph, precision, source.verifier.calls, rewritten.rewriting, find_ranges)

    def _rounding(self, rewritten: Rewritten, reduced: Reduced) -> Rounding:
        exported, mixed = rewritten.simplified.graph, self._mixed(rewritten) if reduced.layers else None
        return Rounding(self.source.verifier, exported, rewritten.rewriting.lineage, mixed, reduced.layers)

    def set_profiles(self, rewritten: Rewritten, reduced: Reduced, strategy: Strategy) -> Candidate:
        """Lowers the minimums to 1, and adds the static profiles."""
        options, variant, lowered = self.options, self.target.variant, self._lowered(rewritten, strategy.raised)
        graph = replace(reduced.graph, engine_spec=lowered.after)
        # Where TensorRT times its kernels, each profile makes the build much longer.
        is_cheap = variant is not None and "timed kernels" in variant.lacks
        if strategy.optimize and variant is not None and (options.tune or (is_cheap and options._pins_sizes)):
            graph = graph.with_spec(pinned=static_sizes(graph, self.source.verifier.calls, options.tune))
        tf32 = strategy.tf32 and reduced.allows_tf32 and options.precision != "fp32"
        in_tf32 = tf32 and self.target.gpu is not None and precision_of(graph) == "float32"
        if in_tf32 and "NonMaxSuppression" in rewritten.simplified.graph.operators:
            tf32, strategy = False, replace(strategy, notes=(*strategy.notes, _WITHOUT_TF32))
        return Candidate(graph, tf32, rewritten, reduced, lowered, strategy)

    @memoised
    def _lowered(self, rewritten: Rewritten, raised: frozenset[str]) -> Lowered:
        with self.clock("verify"):
            return lower_minimum(rewritten.graph, self.source.verifier, self.source.open_minimum, raised)

    def build_and_verify(self, candidate: Candidate) -> Converted:
        """A candidate that has failed is not built again, whichever strategy leads to it."""
        graph = candidate.graph
        choices = [graph.engine_spec.to_json(), candidate.tf32, candidate.strategy.float32_accumulation]
        key = digest([graph.skeleton.SerializeToString()], choices)
        if key not in self._failed:
            part = self._memo.pop(key, None)
            try:
                verifier = self._verifier(candidate)
                with self.clock("verify"):
                    verifier.require_conditions()
                if self.options.verify and candidate.reduced.layers:
                    with self.clock("precision"), verifier.classified():
                        self._rounding(candidate.rewritten, candidate.reduced).require_accuracy()
                part, executor = self._build(candidate, verifier) if part is None else (part, self._executor(part))
                with self.clock("verify"):
                    findings = verifier.verify(on_arrays(executor), part.graph, repeats_of(executor, self.target.gpu))
                    return self._converted(candidate, part, executor, findings)
            except AttemptFailed as failure:
                self._failed[key] = failure
                if failure.mismatch is not None and failure.mismatch.leaves_the_path:
                    self._memo[key] = part  # It still serves the samples' path, if PyTorch takes the other calls.
        raise self._failed[key]

    def _verifier(self, candidate: Candidate) -> AttemptVerifier:
        graph, rewritten, lowered = candidate.graph, candidate.rewritten, candidate.lowered
        on_gpu, is_mixed = self.target.gpu is not None, reduced_type(graph) is not None
        is_half = not is_mixed and precision_of(graph) in ("float16", "bfloat16")
        in_use = InUse(
            optimizations=bool(graph.engine_spec.pinned) or any(each.name in graph.rewrites for each in OPTIMIZATIONS),
            reduced=is_mixed or is_half,
            mixed=is_mixed or (is_half and own_precision(rewritten.simplified.graph) is not None),
            tf32=candidate.tf32 and on_gpu,
            branches="If" in graph.operators and any(map(layers_in_branches, typed(graph).graph)),
            float16=on_gpu and precision_of(graph) == "float16",
        )
        steps = {**rewritten.simplified.steps, REWRITE: replace(rewritten.graph, engine_spec=graph.engine_spec)}
        steps.update({PRECISION: graph} if is_mixed else {})

        def rounding(mismatch: MismatchError) -> Failure | None:
            if not (in_use.reduced or in_use.tf32):
                return None
            is_small = bool(lowered.suspects(mismatch.test_input) - lowered.batch_axes)
            return self._rounding(rewritten, candidate.reduced).explains(mismatch, is_small)

        def build(opened: Graph) -> Run:
            return on_arrays(self._start(opened, candidate)[1])

        compares = bool(self.options.verify)
        return AttemptVerifier(
            self.source.verifier,
            lowered,
            steps,
            compares,
            in_use,
            rounding,
            build if on_gpu else None,
            self._more_sizes,
        )

    def _build(self, candidate: Candidate, verifier: AttemptVerifier) -> tuple[Part, Executor]:
        try:
            with self.clock("build"):
                return self._start(candidate.graph, candidate)
        except AttemptFailed as failure:
            if failure.kind in (Failure.BUILD, Failure.SMALL_SIZE):
                with self.clock("verify"):
                    verifier.require_shapes_fit(verifier.steps[REWRITE])
            failure.in_use = replace(verifier.in_use, lowered=candidate.lowered.suspects(None))
            if failure.kind is Failure.SMALL_SIZE and not failure.in_use.lowered:
                failure.kind = Failure.BUILD
            raise

    def _start(self, graph: Graph, candidate: Candidate) -> tuple[Part, Executor]:
        target, options, calls, engine = self.target, self.options, self.source.verifier.calls, None
        graph = finished(graph, target.variant, calls, options, candidate.tf32)
        if candidate.strategy.float32_accumulation:  # Last, or the casts of weights would be folded.
            graph = apply_rewrites(graph, [float32_accumulation], rewriting_for(graph, calls, options))
        if target.variant is not None:
            settings = replace(settings_for(target.variant, target.gpu, options), tf32=candidate.tf32)
            if target.gpu is not None:
                torch.cuda.empty_cache()  # What the reference runs have freed, the builder's process may need.
            engine = compile_graph(graph, settings, calls, self.budget)
        part = Part("", self.source.signature, graph if engine is None else engine.graph, engine)
        return part, self._executor(part)

    def _executor(self, part: Part) -> Executor:
        executor = executor_for(part, self.target.gpu, self.options.cuda_graphs, self.options.plugin_paths)
        if isinstance(executor, TensorRTExecutor) and part.engine and part.engine.refittable:
            executor.take_weights_of(part.graph)  # RTX takes seconds over a first refit. Verification proves it too.
        return executor

    def _converted(self, candidate: Candidate, part: Part, executor: Executor, findings: Findings | None) -> Converted:
        verifier, strategy = self.source.verifier, candidate.strategy
        part = replace(part, test_case=stored_test_case(verifier, part.graph))
        if isinstance(executor, TensorRTExecutor) and part.engine is not None:
            executor.reset()  # Frees the scratch memory, and forgets which shapes the probes had.
            part = replace(part, engine=replace(part.engine, kernels=spooled(executor.kernels)))
        report = report_of(part, strategy, candidate.reduced)
        return Converted(part, executor, with_findings(report, findings, verifier, self.target))
