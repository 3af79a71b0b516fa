"""Comparing a graph or an engine with the reference, on the samples and across the profiles."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from .._core.arrays import Array
from .._core.calls.probes import Sizes, resized_calls, sizes_between
from .._core.calls.spec import BrokenAssumption, EngineSpec, Guard, corner, show_sizes
from .._core.comparison import Comparison, compare_arrays
from .._core.graph.element_types import precision_of
from .._core.graph.graph import Graph
from ..errors import BuildError, InputError, VerificationError
from .compare import compare_draws, compare_outputs
from .perturbed import perturbed_results
from .reference import Reference, ReferenceFailedError
from .ties import Ties

Run = Callable[[Sequence[Array]], Sequence[Array]]
# Runs an engine several times, as a CUDA graph too if the flag is set, and yields each result that is new.
Repeat = Callable[[Sequence[Array], bool], Iterator[Sequence[Array]]]
Accept = Callable[[Sequence[Array], Sequence[Array]], bool]

LARGEST_PROBE = 1 << 28
_DRAWS = 6


@dataclass(frozen=True)
class TestInput:
    label: str
    arrays: Sequence[Array]
    expected: Sequence[Array]
    is_sample: bool
    must_pass: bool = False  # Even a guard on the data may not refuse it.


@dataclass
class Findings:
    """What a verification that passed has to say."""

    tolerance: float
    errors: dict[str, float] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class MismatchError(VerificationError):
    """The result for a test input was wrong, or `refused`. `diagnose` turns it into the error that the user sees."""

    def __init__(self, test_input: TestInput, problem: str, tolerance: float, refused: bool = False) -> None:
        super().__init__(f"On {test_input.label}: {problem}")
        self.test_input = test_input
        self.tolerance = tolerance
        self.refused = refused
        self.error = math.inf  # The largest of the outputs' errors.
        self.overflowed = False  # Whether an output has NaN or infinity that it should not.

    @property
    def guard(self) -> Guard | None:
        """The guard that refused the input, if one did."""
        return self.__cause__.guard if isinstance(self.__cause__, BrokenAssumption) else None

    @property
    def leaves_the_path(self) -> bool:
        """Whether only a synthetic call was refused, for taking another way through the model's Python code."""
        return self.refused and not self.test_input.is_sample and (self.guard is None or self.guard.kind != "bound")


def default_tolerance(graph: Graph, tf32: bool) -> float:
    if graph.operators & {"QuantizeLinear", "DequantizeLinear"}:
        return 1.5e-1
    types = {precision_of(graph), *(spec.dtype for spec in graph.engine_spec.outputs)}
    return max(tolerance_of(dtype, tf32) for dtype in types)


def tolerance_of(dtype: str, tf32: bool = False) -> float:
    return {"bfloat16": 5e-2, "float16": 1e-2}.get(dtype, 5e-3 if tf32 else 1e-3)


@dataclass(frozen=True)
class Verifier:
    """`tolerance` and `accept` are the user's, where given. Of `calls`, the first `samples` are not synthetic.

    With `may_decline`, a graph may refuse synthetic shapes that break its conditions.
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

    def verify(
        self, run: Run, graph: Graph, repeat: Repeat | None = None, at_size_one: Sequence[TestInput] = ()
    ) -> Findings:
        """Compares on every test input. An engine on a GPU comes with `repeat`, which then runs in place of `run`."""
        findings = Findings(self.tolerance_for(graph, on_gpu=repeat is not None))
        test_inputs = self._test_inputs(graph.engine_spec, at_size_one, findings.unchecked)
        return self._try_all(run, graph.engine_spec, test_inputs, findings, repeat)

    def recheck(self, run: Run, graph: Graph, on_gpu: bool, tolerance: float | None = None) -> Findings:
        """Compares once on each sample, for an engine that has been verified before."""
        findings = Findings(tolerance or self.tolerance_for(graph, on_gpu))
        return self._try_all(run, graph.engine_spec, self.sample_inputs(graph.engine_spec), findings, None)

    def require_covered(
        self, admit: Callable[[Sequence[Array]], object], engine_spec: EngineSpec, probes: bool
    ) -> None:
        """Raises if `admit` refuses a sample or, with `probes`, any test input. No result is compared."""
        samples = (TestInput(label, call, (), is_sample=True) for label, call in self._samples(engine_spec))
        for test_input in itertools.chain(samples, self._probes(engine_spec, (), []) if probes else ()):
            try:
                with _as_mismatch(test_input, self.tolerance or 1e-3):
                    admit(test_input.arrays)
            except MismatchError as mismatch:
                if not self._excuse(mismatch):
                    expected = self.reference.expected(test_input.arrays, test_input.is_sample)
                    mismatch.test_input = replace(test_input, expected=expected)
                    raise

    def _excuse(self, mismatch: MismatchError) -> str:
        """Why a refusal is no failure, if it is none."""
        test_input, guard = mismatch.test_input, mismatch.guard
        if test_input.is_sample or test_input.must_pass:
            return ""
        if self.may_decline and mismatch.leaves_the_path:
            return f"{test_input.label}: it runs in PyTorch. {mismatch.__cause__}"
        # Synthetic data may take another branch or pass a bound. The guard has then done its job.
        if guard is not None and guard.on_data and guard.kind != "value":
            return f"{test_input.label}: its synthetic data was refused. {guard.message}"
        return ""

    def _try_all(
        self,
        run: Run,
        engine_spec: EngineSpec,
        test_inputs: Iterator[TestInput],
        findings: Findings,
        repeat: Repeat | None,
    ) -> Findings:
        for test_input in test_inputs:
            try:
                comparisons = self.compare(run, test_input, engine_spec, findings.tolerance, repeat)
            except MismatchError as mismatch:
                if not (excuse := self._excuse(mismatch)):
                    raise
                findings.unchecked.append(excuse)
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
        self, run: Run, test_input: TestInput, engine_spec: EngineSpec, tolerance: float, repeat: Repeat | None = None
    ) -> list[Comparison]:
        """Raises `MismatchError` unless every result is right. Of a random model's, only the first is compared."""
        arrays, comparisons = test_input.arrays, None
        results: Iterator[Sequence[Array]] = iter(map(run, [arrays]))
        if repeat is not None:  # The runtime checks the kernels of later captures itself.
            results = repeat(arrays, engine_spec.sizes_of(arrays) in (*engine_spec.pinned, self._example(engine_spec)))
        while True:
            with _as_mismatch(test_input, tolerance):
                actual = next(results, None)
            if actual is None:
                return comparisons or []
            if comparisons is None or not self.reference.is_random:
                comparisons = self._compare(test_input, actual, engine_spec, tolerance)

    def _example(self, engine_spec: EngineSpec) -> Sizes:
        return engine_spec.sizes_of(self.calls[0])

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
                raise _mismatch(test_input, "the verify function returned False.", tolerance, comparisons, actual)
            return [
                Comparison(v.error if math.isfinite(v.error) else 0.0, note="was accepted by the verify function")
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
                raise _mismatch(test_input, f"{spec.name!r} {comparison.problem}.", tolerance, comparisons, actual)
        return comparisons

    def probe(self, engine_spec: EngineSpec, options: Sequence[Sizes], what: str) -> TestInput | str:
        """A test input at the first of these sizes that the reference takes, or why there is none."""
        reason = ""
        for sizes in options:
            label = f"{what} ({show_sizes(sizes)})" if sizes else what
            if sum(math.prod(spec.sized(sizes)) for spec in engine_spec.inputs) > LARGEST_PROBE:
                reason = reason or f"{label}: its inputs would have more than {LARGEST_PROBE:,} elements."
                continue
            for arrays in resized_calls(engine_spec, self.calls, sizes):
                try:
                    return TestInput(label, arrays, self.reference.expected(arrays), is_sample=False)
                except ReferenceFailedError as error:
                    reason = reason or f"{label}: the original does not take the synthetic input ({error})."
        return reason

    def _test_inputs(
        self, engine_spec: EngineSpec, at_size_one: Sequence[TestInput], unchecked: list[str]
    ) -> Iterator[TestInput]:
        return itertools.chain(self.sample_inputs(engine_spec), self._probes(engine_spec, at_size_one, unchecked))

    def _samples(self, engine_spec: EngineSpec) -> Iterator[tuple[str, Sequence[Array]]]:
        for number, call in enumerate(self.calls[: self.samples], 1):
            sizes = engine_spec.sizes_of(call)
            name = "the example" if number == 1 else f"call {number}"
            yield name + (f" ({show_sizes(sizes)})" if sizes else ""), call

    def sample_inputs(self, engine_spec: EngineSpec) -> Iterator[TestInput]:
        for label, call in self._samples(engine_spec):
            try:
                expected = self.reference.expected(call, is_sample=True)
            except ReferenceFailedError as error:
                raise InputError(f"The original model cannot be run on {label}: {error}") from error
            yield TestInput(label, call, expected, is_sample=True)

    def run_samples(self, engine_spec: EngineSpec) -> None:
        """Makes sure that the reference has run on each, and so has recorded its ranges."""
        collections.deque(self.sample_inputs(engine_spec), maxlen=0)

    def _probes(
        self, engine_spec: EngineSpec, at_size_one: Sequence[TestInput], unchecked: list[str]
    ) -> Iterator[TestInput]:
        """The small sizes come last, so that a failure there is known to be theirs alone."""
        seen = [engine_spec.sizes_of(call) for call in self.calls]
        done = seen[: self.samples]

        def probes(what: str, options: Sequence[Sizes], is_point: bool = True) -> Iterator[TestInput]:
            if is_point and (not options[0] or options[0] in done):
                return
            test_input = self.probe(engine_spec, options, what)
            if isinstance(test_input, str):
                unchecked.append(test_input)
            else:
                done.append(engine_spec.sizes_of(test_input.arrays))
                yield test_input

        for profile in engine_spec.profiles:
            yield from probes("the largest shapes", [corner(profile, 2)])
            between = sizes_between(profile, [*seen, *engine_spec.pinned])
            yield from probes("a size in between" if profile else "other values", between, is_point=False)
            if self.may_decline and profile:
                yield from probes("a size on the samples' grid", between[1:], is_point=False)
        for sizes in engine_spec.pinned:  # Each has kernels of its own.
            yield from probes("a static profile", [sizes])
        for test_input in at_size_one:
            done.append(engine_spec.sizes_of(test_input.arrays))
            yield test_input
        for profile in engine_spec.profiles:
            yield from probes("the smallest shapes", [corner(profile, 0)])


def _mismatch(
    test_input: TestInput, problem: str, tolerance: float, comparisons: Sequence[Comparison], actual: Sequence[Array]
) -> MismatchError:
    mismatch = MismatchError(test_input, problem, tolerance)
    mismatch.error = max(comparison.error for comparison in comparisons)
    pairs = zip(test_input.expected, actual, strict=True)
    mismatch.overflowed = any(
        np.isfinite(want).sum() > np.isfinite(got).sum() for want, got in pairs if want.shape == got.shape
    )
    return mismatch


@contextmanager
def _as_mismatch(test_input: TestInput, tolerance: float) -> Iterator[None]:
    try:
        yield
    except (InputError, BuildError) as error:
        raise MismatchError(test_input, error.summary, tolerance, isinstance(error, BrokenAssumption)) from error
