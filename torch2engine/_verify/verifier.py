"""Running a candidate beside the original, on the samples and across the profiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._core.arrays import Array
from .._core.calls.probes import Sizes, resized_calls, sizes_between
from .._core.calls.spec import BrokenAssumption, EngineSpec, corner, show_sizes
from .._core.comparison import Comparison, compare_arrays
from .._core.graph.element_types import precision_of
from .._core.graph.graph import Graph
from ..errors import BuildError, InputError, VerificationError
from .compare import compare_draws, compare_outputs
from .perturbed import perturbed_results
from .reference import Reference, ReferenceFailedError
from .ties import Ties

Run = Callable[[Sequence[Array]], Sequence[Array]]
Accept = Callable[[Sequence[Array], Sequence[Array]], bool]

LARGEST_PROBE = 1 << 28
_DRAWS = 6
# Later runs replay a CUDA graph with other kernels, and a kernel with a race can be right the first time.
_GPU_RUNS = 6


@dataclass(frozen=True)
class TestInput:
    label: str
    arrays: Sequence[Array]
    expected: Sequence[Array]
    is_sample: bool


@dataclass
class Findings:
    """What a verification that passed has to say."""

    tolerance: float
    errors: dict[str, float] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class MismatchError(VerificationError):
    """A trial failed. `blame` turns it into the error that the user sees."""

    def __init__(self, test_input: TestInput, problem: str, tolerance: float, refused: bool = False) -> None:
        super().__init__(f"On {test_input.label}: {problem}")
        self.test_input = test_input
        self.tolerance = tolerance
        self.refused = refused

    @property
    def leaves_the_path(self) -> bool:
        """Whether only a made-up call was refused, for taking another way through the model's Python code."""
        guard = getattr(self.__cause__, "guard", None)
        return self.refused and not self.test_input.is_sample and (guard is None or guard.kind != "bound")


def default_tolerance(graph: Graph, tf32: bool) -> float:
    if graph.operators & {"QuantizeLinear", "DequantizeLinear"}:
        return 1.5e-1
    types = {precision_of(graph), *(spec.dtype for spec in graph.engine_spec.outputs)}
    return max({"bfloat16": 5e-2, "float16": 1e-2}.get(dtype, 5e-3 if tf32 else 1e-3) for dtype in types)


@dataclass(frozen=True)
class Verifier:
    """`tolerance` and `accept` are the user's, where given. Of `calls`, the first `samples` are not made up.

    With `may_decline`, a graph may refuse made-up shapes that break its conditions.
    """

    reference: Reference
    calls: Sequence[Sequence[Array]]
    samples: int
    tolerance: float | None = None
    accept: Accept | None = None
    allows_tf32: bool = True
    may_decline: bool = False

    def tolerance_for(self, graph: Graph, on_gpu: bool) -> float:
        return self.tolerance or default_tolerance(graph, self.allows_tf32 and (on_gpu or self.reference.on_gpu))

    def verify(self, run: Run, graph: Graph, on_gpu: bool) -> Findings:
        findings = Findings(self.tolerance_for(graph, on_gpu))
        test_inputs = itertools.chain(
            self._sample_inputs(graph.engine_spec), self._probes(graph.engine_spec, findings.unchecked)
        )
        return self._try_all(run, graph.engine_spec, test_inputs, findings, _GPU_RUNS if on_gpu else 1)

    def recheck(self, run: Run, graph: Graph, on_gpu: bool, tolerance: float | None = None) -> Findings:
        """Each sample once, for an engine that has been verified before."""
        findings = Findings(tolerance or self.tolerance_for(graph, on_gpu))
        return self._try_all(run, graph.engine_spec, self._sample_inputs(graph.engine_spec), findings, 1)

    def _try_all(
        self, run: Run, engine_spec: EngineSpec, test_inputs: Iterator[TestInput], findings: Findings, runs: int
    ) -> Findings:
        for test_input in test_inputs:
            try:
                comparisons = self.compare(run, test_input, engine_spec, findings.tolerance, runs)
            except MismatchError as mismatch:
                guard = mismatch.__cause__.guard if isinstance(mismatch.__cause__, BrokenAssumption) else None
                if self.may_decline and mismatch.leaves_the_path:
                    findings.unchecked.append(f"{test_input.label}: it runs in PyTorch. {mismatch.__cause__}")
                    continue
                # Made-up data may take another branch or pass a bound. The check has then done its job.
                if test_input.is_sample or guard is None or not guard.on_data or guard.kind == "value":
                    raise
                findings.unchecked.append(f"{test_input.label}: its made-up data was refused. {guard.message}")
                continue
            findings.checked.append(test_input.label)
            for spec, comparison, expected in zip(engine_spec.outputs, comparisons, test_input.expected, strict=True):
                findings.errors[spec.name] = max(findings.errors.get(spec.name, 0.0), comparison.error)
                note = comparison.note or (
                    "was empty, which proves little" if test_input.is_sample and not expected.size else ""
                )
                if note and (line := f"{spec.name} {note}") not in findings.notes:
                    findings.notes.append(line)
        if not findings.checked:
            raise VerificationError(
                f"Nothing could be verified. {findings.unchecked[0]} Give an example, or pass verify=False."
            )
        return findings

    def compare(
        self, run: Run, test_input: TestInput, engine_spec: EngineSpec, tolerance: float, runs: int = 1
    ) -> list[Comparison]:
        previous: Sequence[Array] = ()
        for _ in range(runs):
            try:
                actual = run(test_input.arrays)
            except (InputError, BuildError) as error:
                raise MismatchError(
                    test_input, error.summary, tolerance, isinstance(error, BrokenAssumption)
                ) from error
            if not previous or not (self.reference.is_random or all(map(np.array_equal, previous, actual))):
                comparisons = self._compare(test_input, actual, engine_spec, tolerance)
            previous = actual
        return comparisons

    def _compare(
        self, test_input: TestInput, actual: Sequence[Array], engine_spec: EngineSpec, tolerance: float
    ) -> list[Comparison]:
        def find_ties() -> Ties:
            nearby = (
                perturbed_results(self.reference, test_input.arrays, test_input.expected, tolerance)
                if self.accept is None
                else ()
            )
            return replace(self.reference.ties(test_input.arrays, tolerance), nearby=nearby)

        comparisons = compare_outputs(test_input.expected, actual, tolerance, self.tolerance is None, find_ties)
        if self.accept is not None:
            if not self.accept(test_input.expected, actual):
                raise MismatchError(test_input, "the verify function returned False.", tolerance)
            return [
                Comparison(v.error if math.isfinite(v.error) else 0.0, note="was judged by the verify function")
                for v in comparisons
            ]
        if self.reference.is_random and any(comparison.problem for comparison in comparisons):
            runs = [test_input.expected, *(self.reference.run(test_input.arrays) for _ in range(_DRAWS - 1))]
            for index, draws in enumerate(zip(*runs, strict=True)):
                if comparisons[index].problem and any(
                    compare_arrays(draws[0], d, tolerance / 4).problem for d in draws
                ):
                    comparisons[index] = compare_draws(draws, actual[index])
        for spec, comparison in zip(engine_spec.outputs, comparisons, strict=True):
            if comparison.problem:
                raise MismatchError(test_input, f"{spec.name!r} {comparison.problem}.", tolerance)
        return comparisons

    def require_accepted(self, run: Run, call: Sequence[Array], engine_spec: EngineSpec) -> None:
        """Only that the graph's conditions and checks let the call through."""
        try:
            if engine_spec.conditions or engine_spec.checks:
                run(call)
        except InputError as error:  # A layer may fail on a frozen size before its check is reached.
            test_input = TestInput("a sample", call, self.reference.run(call), True)
            raise MismatchError(test_input, error.summary, 1.0, isinstance(error, BrokenAssumption)) from error

    def probe(self, engine_spec: EngineSpec, options: Sequence[Sizes], what: str) -> TestInput | str:
        """A trial at the first of these sizes that the original takes, or why there is none."""
        reason = ""
        for sizes in options:
            label = f"{what} ({show_sizes(sizes)})" if sizes else what
            if sum(math.prod(spec.sized(sizes)) for spec in engine_spec.inputs) > LARGEST_PROBE:
                reason = reason or f"{label}: its inputs would have more than {LARGEST_PROBE:,} elements."
                continue
            for arrays in resized_calls(engine_spec, self.calls, sizes):
                try:
                    return TestInput(label, arrays, self.reference.run(arrays), is_sample=False)
                except ReferenceFailedError as error:
                    reason = reason or f"{label}: the original does not take the made-up input ({error})."
        return reason

    def _sample_inputs(self, engine_spec: EngineSpec) -> Iterator[TestInput]:
        for number, call in enumerate(self.calls[: self.samples], 1):
            sizes = engine_spec.sizes_of(call)
            label = ("the example" if number == 1 else f"call {number}") + (f" ({show_sizes(sizes)})" if sizes else "")
            try:
                expected = self.reference.run(call)
            except ReferenceFailedError as error:
                raise InputError(f"The original model cannot be run on {label}: {error}") from error
            yield TestInput(label, call, expected, is_sample=True)

    def _probes(self, engine_spec: EngineSpec, unchecked: list[str]) -> Iterator[TestInput]:
        seen = [engine_spec.sizes_of(call) for call in self.calls]
        done = seen[: self.samples]
        for profile in engine_spec.profiles:
            points: dict[str, list[Sizes]]
            points = {"the smallest shapes": [corner(profile, 0)], "the largest shapes": [corner(profile, 2)]}
            points = {what: options for what, options in points.items() if profile and options[0] not in done}
            between = sizes_between(profile, [*seen, *engine_spec.pinned])
            points["a size in between" if profile else "other values"] = between
            if self.may_decline and profile:
                points["a size on the samples' grid"] = between[1:]
            for what, options in points.items():
                test_input = self.probe(engine_spec, options, what)
                if isinstance(test_input, str):
                    unchecked.append(test_input)
                else:
                    done.append(engine_spec.sizes_of(test_input.arrays))
                    yield test_input
        for sizes in (sizes for sizes in engine_spec.pinned if sizes not in done):  # Each has kernels of its own.
            test_input = self.probe(engine_spec, [sizes], "a shape with static speed")
            if isinstance(test_input, str):
                unchecked.append(test_input)
            else:
                yield test_input
