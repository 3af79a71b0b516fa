"""Verifying one attempt, and telling from a mismatch which kind of failure it is."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .._core.arrays import Array
from .._core.graph.graph import Graph
from .._core.retry import AttemptFailed, Failure, InUse
from .._runtime.on_onnxruntime import OnnxRuntimeExecutor
from ..errors import OUT_OF_MEMORY, EnvironmentProblem, ExportError, InputError, VerificationError
from .diagnose import EXPORT, ONNXSIM, explain, failing_step
from .minimum import Lowered, require_shapes_fit
from .more_sizes import MoreSizes
from .verifier import Findings, MismatchError, Repeat, Run, TestInput, Verifier

_EXPORTED_GUARD = "t2e.check."


@dataclass(frozen=True)
class AttemptVerifier:
    """Its methods raise `AttemptFailed`. `steps` has the graph as each step left it, for the diagnosis.

    `compares` is false under verify=False. `rounding` gives the kind of failure where rounding explains a mismatch.
    `build` makes an engine of a graph, and `more_sizes` has further sizes to probe, where there is a GPU.
    """

    verifier: Verifier
    lowered: Lowered
    steps: Mapping[str, Graph]
    compares: bool
    in_use: InUse
    rounding: Callable[[MismatchError], Failure | None] = lambda mismatch: None
    build: Callable[[Graph], Run] | None = None
    more_sizes: MoreSizes | None = None

    def require_conditions(self) -> None:
        """Comes before the build, since no engine can mend a condition that a test input breaks."""
        spec = self.lowered.after
        if spec.conditions:
            with self.classified():
                self.verifier.require_covered(
                    lambda call: spec.check_conditions(spec.sizes_of(call)), spec, self.compares
                )

    def require_shapes_fit(self, graph: Graph) -> None:
        """Comes after a failed build: to TensorRT, a size that the export froze is only an impossible profile."""
        if self.compares:
            with self.classified():
                self.verifier.require_covered(lambda call: require_shapes_fit(graph, call), graph.engine_spec, True)

    def verify(self, run: Run, graph: Graph, repeat: Repeat | None = None) -> Findings | None:
        try:
            with self.classified():
                if self.compares:
                    tolerances = self.verifier.tolerances_for(graph, repeat is not None, self.steps[EXPORT])
                    at_size_one = list(self.lowered.test_inputs.values())
                    return self.verifier.verify(run, graph, repeat, at_size_one, tolerances, self.more_sizes)
                self._verify_own_choices(run, graph, on_gpu=repeat is not None)
                return None
        except AttemptFailed as failure:
            if failure.kind is Failure.SMALL_SIZE and failure.mismatch is not None:
                fails = functools.partial(self._fails, run, graph, failure.mismatch.tolerances)
                more = self.lowered.failing_too(failure.mismatch.test_input, self.verifier, fails)
                failure.in_use = replace(failure.in_use, lowered=failure.in_use.lowered | more)
            raise
        except EnvironmentProblem as problem:
            if repeat is not None:
                raise
            error = ExportError(
                f"The graph cannot be verified without a GPU. {problem} Convert on a GPU, or pass verify=False."
            )
            raise AttemptFailed.of(Failure.EXPORT, error) from problem

    def _fails(self, run: Run, graph: Graph, tolerances: Sequence[float], test_input: TestInput) -> bool:
        try:
            self.verifier.compare(run, test_input, graph.engine_spec, tolerances)
        except (MismatchError, EnvironmentProblem):
            return True
        return False

    def _verify_own_choices(self, run: Run, graph: Graph, on_gpu: bool) -> None:
        """With verification off, a graph must still take its samples, and neither size 1 nor onnxsim may be wrong."""
        verifier, spec = self.verifier, graph.engine_spec

        def run_or_refuse(arrays: Sequence[Array]) -> Sequence[Array]:
            try:
                return run(arrays)
            except EnvironmentProblem as problem:
                raise InputError(str(problem)) from problem

        if spec.conditions or any(not guard.is_on_range for guard in spec.checks):
            verifier.require_covered(run, spec, probes=False)
        tolerances = verifier.tolerances_for(graph, on_gpu, self.steps[EXPORT]) if self.lowered.test_inputs else ()
        for test_input in self.lowered.test_inputs.values():
            try:
                verifier.compare(run_or_refuse, test_input, spec, tolerances)
            except MismatchError as mismatch:
                if self.rounding(mismatch) is None:
                    raise
        if ONNXSIM in self.steps and self._mismatch(run, graph, on_gpu):
            simplified = self.steps[ONNXSIM]
            found = self._mismatch(OnnxRuntimeExecutor(simplified).run_arrays, simplified, on_gpu=False)
            steps = {step: self.steps[step] for step in (EXPORT, ONNXSIM)}
            if found and failing_step(found, steps, verifier, ran_on_gpu=False) == ONNXSIM:
                raise AttemptFailed.of(Failure.ONNXSIM, found)

    def _mismatch(self, run: Run, graph: Graph, on_gpu: bool) -> MismatchError | None:
        """None too where nothing could be compared."""
        try:
            self.verifier.verify(run, graph, (lambda arrays, _: map(run, [arrays])) if on_gpu else None)
        except MismatchError as mismatch:
            return mismatch
        except (EnvironmentProblem, VerificationError):
            pass
        except RuntimeError as error:
            if not OUT_OF_MEMORY.search(str(error)):
                raise
        return None

    @contextlib.contextmanager
    def classified(self) -> Iterator[None]:
        """Turns a mismatch into the failure of its kind."""
        try:
            yield
        except MismatchError as mismatch:
            raise self._failure(mismatch) from mismatch

    def _failure(self, mismatch: MismatchError) -> AttemptFailed:
        small = self.lowered.suspects(mismatch.test_input)
        by_export = mismatch.refused and (mismatch.guard is None or mismatch.guard.name.startswith(_EXPORTED_GUARD))
        other = Failure.SMALL_SIZE if small else Failure.EXPORT if by_export else Failure.WRONG

        def explanation() -> VerificationError:
            return explain(mismatch, self.steps, self.verifier, self.build)

        kind, in_use = self.rounding(mismatch) or other, replace(self.in_use, lowered=small)
        return AttemptFailed(kind, VerificationError, mismatch.summary, explanation, in_use, mismatch)
