"""Running a graph or an engine on the samples and across the profiles. `judging.py` decides on each result."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from .._core.arrays import Array, is_float
from .._core.calls.probes import Sizes, on_grid, padded_calls, permuted_calls, resized_calls, sizes_between
from .._core.calls.spec import BrokenAssumption, EngineSpec, corner, show_sizes
from .._core.comparison import FLOOR, Comparison
from .._core.graph.graph import Graph
from ..errors import BuildError, InputError, VerificationError
from .findings import DECLINED, LARGEST, TOO_SMALL, Findings, MismatchError, TestInput
from .judging import Accept, Judge
from .more_sizes import MoreSizes
from .reference import Reference, ReferenceFailedError
from .tolerances import default_tolerance, output_tolerances

__all__ = ["Findings", "MismatchError", "Repeat", "Run", "TestInput", "Verifier", "default_tolerance"]

Run = Callable[[Sequence[Array]], Sequence[Array]]
# Runs an engine several times, as a CUDA graph too if the flag is set, and yields each result that is new.
Repeat = Callable[[Sequence[Array], bool], Iterator[Sequence[Array]]]

LARGEST_PROBE = 1 << 28
_MOST_TRIED = 4  # Samples to look through for ids or a mask that can be changed.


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

    def tolerances_for(self, graph: Graph, on_gpu: bool, exported: Graph | None = None) -> Sequence[float]:
        """For each output of a graph that computes the whole result."""
        if self.tolerance:
            return [self.tolerance] * len(graph.engine_spec.outputs)
        return output_tolerances(graph, self.allows_tf32 and (on_gpu or self.reference.on_gpu), exported)

    def verify(
        self,
        run: Run,
        graph: Graph,
        repeat: Repeat | None = None,
        at_size_one: Sequence[TestInput] = (),
        tolerances: Sequence[float] | None = None,
        more_sizes: MoreSizes | None = None,
    ) -> Findings:
        """Compares on every test input. An engine on a GPU comes with `repeat`, which then runs in place of `run`.

        Without `tolerances`, every output has that of the graph's coarsest type.
        """
        spec, loosest = graph.engine_spec, self.tolerance_for(graph, on_gpu=repeat is not None)
        tally = _Tally(self, run, repeat, spec, tolerances or [loosest] * len(spec.outputs), Findings(loosest))
        more = None if more_sizes is None else functools.partial(self._try_more_sizes, tally, more_sizes)
        probes = self._probes(spec, at_size_one, tally.findings.unchecked, more)
        for test_input in itertools.chain(self.sample_inputs(spec), self._other_integers(spec, tally.findings), probes):
            tally.add(test_input)
        return tally.finished()

    def recheck(self, run: Run, graph: Graph, on_gpu: bool, tolerance: float | None = None) -> Findings:
        """Compares once on each sample, for an engine that has been verified before."""
        spec, tolerance = graph.engine_spec, tolerance or self.tolerance_for(graph, on_gpu)
        tally = _Tally(self, run, None, spec, [tolerance] * len(spec.outputs), Findings(tolerance))
        for test_input in self.sample_inputs(spec):
            tally.add(test_input)
        return tally.finished()

    def require_covered(
        self, admit: Callable[[Sequence[Array]], object], engine_spec: EngineSpec, probes: bool
    ) -> None:
        """Raises if `admit` refuses a sample or, with `probes`, any test input. No result is compared."""
        samples = (TestInput(label, call, (), is_sample=True) for label, call in self._samples(engine_spec))
        for test_input in itertools.chain(samples, self._probes(engine_spec, (), []) if probes else ()):
            try:
                with _as_mismatch(test_input, [self.tolerance or 1e-3] * len(engine_spec.outputs)):
                    admit(test_input.arrays)
            except MismatchError as mismatch:
                if not self.excuse(mismatch):
                    expected = self.reference.expected(test_input.arrays, test_input.is_sample)
                    mismatch.test_input = replace(test_input, expected=expected)
                    raise

    def excuse(self, mismatch: MismatchError) -> str:
        """Why a refusal is no failure, if it is none."""
        test_input, guard = mismatch.test_input, mismatch.guard
        if test_input.is_sample or test_input.must_pass:
            return ""
        if self.may_decline and mismatch.leaves_the_path:
            return f"{test_input.label}: {DECLINED}. {mismatch.problem}"
        if test_input.may_be_refused and mismatch.__cause__ is not None:
            return f"{test_input.label}: it was refused. {mismatch.problem}"
        # Synthetic data may take another branch or pass a bound. The guard has then done its job.
        if guard is not None and guard.on_data and guard.kind != "value":
            return f"{test_input.label}: its synthetic data was refused. {guard.message}"
        return ""

    def compare(
        self,
        run: Run,
        test_input: TestInput,
        engine_spec: EngineSpec,
        tolerances: Sequence[float],
        repeat: Repeat | None = None,
    ) -> list[Comparison]:
        """Raises `MismatchError` unless every result is right. Of a random model's, the first and the last count."""
        arrays = test_input.arrays
        results: Iterator[Sequence[Array]] = iter(map(run, [arrays]))
        if repeat is not None:  # The runtime checks the kernels of later captures itself.
            results = repeat(arrays, engine_spec.sizes_of(arrays) in (*engine_spec.pinned, self._example(engine_spec)))
        if self.reference.is_random:
            results = _first_and_last(results)
        judge = Judge(self.reference, test_input, engine_spec, tolerances, self.accept, self.tolerance is None)
        comparisons: list[Comparison] = []
        while True:
            with _as_mismatch(test_input, tolerances):
                actual = next(results, None)
            if actual is None:
                return comparisons
            comparisons = judge.compare(actual)

    def _example(self, engine_spec: EngineSpec) -> Sizes:
        return engine_spec.sizes_of(self.calls[0])

    def probe(self, engine_spec: EngineSpec, options: Sequence[Sizes], what: str, seed: int = 0) -> TestInput | str:
        """A test input at the first of these sizes that the reference takes, or why there is none."""
        reason = ""
        for sizes in options:
            label = f"{what} ({show_sizes(sizes)})" if sizes else what
            if sum(math.prod(spec.sized(sizes)) for spec in engine_spec.inputs) > LARGEST_PROBE:
                reason = reason or f"{label}: its inputs would have more than {LARGEST_PROBE:,} elements."
            elif isinstance(
                found := self._first_taken(resized_calls(engine_spec, self.calls, sizes, seed), label), str
            ):
                reason = reason or found
            else:
                return found
        return reason

    def _first_taken(self, calls: Iterator[list[Array]], label: str) -> TestInput | str:
        reason = ""
        for arrays in calls:
            try:
                return TestInput(label, arrays, self.reference.expected(arrays), is_sample=False)
            except ReferenceFailedError as error:
                reason = reason or f"{label}: the original does not take the synthetic input ({error})."
        return reason

    def _other_integers(self, engine_spec: EngineSpec, findings: Findings) -> Iterator[TestInput]:
        """Cutting and tiling keep the ids in order and a full mask full, which would hide a graph that ignores them."""
        for label, changed in (("ids in another order", permuted_calls), ("a padded mask", padded_calls)):
            tries = (self._first_taken(changed(engine_spec, call), label) for call in self.calls[:_MOST_TRIED])
            if isinstance(found := next(filter(None, tries), None), TestInput):
                yield replace(found, may_be_refused=True)
            elif found:
                findings.unchecked.append(found)

    def _try_more_sizes(self, tally: _Tally, more_sizes: MoreSizes, done: Sequence[Sizes], cost: float) -> None:
        """A fault in a kernel comes with the shape, and a tie that turns comes with the data.

        So a mismatch behind a tie counts only if it shows on other data too. Otherwise a model with many ties would
        be the likelier to fail, the more time there is for probes.
        """
        spec, seen = tally.engine_spec, [tally.engine_spec.sizes_of(call) for call in self.calls]
        for sizes in more_sizes.sizes(spec, done, cost):
            options = [sizes, on_grid(sizes, spec.profiles[spec.choose_profile(sizes)], seen)]
            for seed in range(2):
                if isinstance(test_input := self.probe(spec, options, "a further size", seed), str):
                    break
                try:
                    tally.add(replace(test_input, may_be_refused=True))
                    break
                except MismatchError as mismatch:
                    if seed or not mismatch.is_behind_ties:
                        raise
                    tally.findings.notes.append(
                        f"{mismatch.summary} That was accepted: the result depends on a choice between nearly "
                        "equal values, and other data of that shape passed."
                    )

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
        self,
        engine_spec: EngineSpec,
        at_size_one: Sequence[TestInput],
        unchecked: list[str],
        more: Callable[[Sequence[Sizes], float], None] | None = None,
    ) -> Iterator[TestInput]:
        """The small sizes come last, so that a failure there is known to be theirs alone.

        `more` is called before them, with the sizes so far and the seconds that a size in between has taken.
        """
        seen = [engine_spec.sizes_of(call) for call in self.calls]
        done, cost = seen[: self.samples], 0.0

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
            yield from probes(LARGEST, [corner(profile, 2)])
            between = sizes_between(profile, [*seen, *engine_spec.pinned])
            start = time.perf_counter()
            yield from probes("a size in between" if profile else "other values", between, is_point=False)
            cost = time.perf_counter() - start
            if self.may_decline and profile:
                yield from probes("a size on the samples' grid", between[1:], is_point=False)
        for sizes in engine_spec.pinned:  # Each has kernels of its own.
            yield from probes("a static profile", [sizes])
        if more is not None:
            more([*done, *(corner(profile, 0) for profile in engine_spec.profiles)], cost)
        for test_input in at_size_one:
            done.append(engine_spec.sizes_of(test_input.arrays))
            yield test_input
        for profile in engine_spec.profiles:
            yield from probes("the smallest shapes", [corner(profile, 0)])


@dataclass
class _Tally:
    """Compares one graph or engine on each test input that it is given, and gathers the findings."""

    verifier: Verifier
    run: Run
    repeat: Repeat | None
    engine_spec: EngineSpec
    tolerances: Sequence[float]
    findings: Findings
    largest: dict[str, float] = field(default_factory=dict)  # Each float output's largest root mean square.

    def add(self, test_input: TestInput) -> None:
        findings, outputs = self.findings, self.engine_spec.outputs
        try:
            comparisons = self.verifier.compare(self.run, test_input, self.engine_spec, self.tolerances, self.repeat)
        except MismatchError as mismatch:
            if not (excuse := self.verifier.excuse(mismatch)):
                raise
            findings.unchecked.append(excuse)
            return
        findings.checked.append(test_input.label)
        for spec, comparison, expected in zip(outputs, comparisons, test_input.expected, strict=True):
            findings.errors[spec.name] = max(findings.errors.get(spec.name, 0.0), comparison.error)
            note = comparison.note or (
                "was empty, which proves little" if test_input.is_sample and not expected.size else ""
            )
            if note and (line := f"{spec.name} {note}") not in findings.notes:
                findings.notes.append(line)
            if is_float(expected) and expected.size and (known := self.largest.get(spec.name, 0.0)) <= FLOOR:
                with np.errstate(over="ignore"):
                    size = float(np.sqrt(np.mean(np.square(expected.astype(np.float32)))))
                self.largest[spec.name] = max(known, size if size >= 0 else math.inf)

    def finished(self) -> Findings:
        findings = self.findings
        if not findings.checked:
            raise VerificationError(
                f"Nothing could be verified. {findings.unchecked[0]} Give an example, or pass verify=False."
            )
        for spec, tolerance in zip(self.engine_spec.outputs, self.tolerances, strict=True):
            findings.tolerances[spec.name] = tolerance
            if self.verifier.accept is None and 0 < self.largest.get(spec.name, 0) <= tolerance * FLOOR:
                findings.notes.append(f"{spec.name} {TOO_SMALL}")
        return findings


def _first_and_last(results: Iterator[Sequence[Array]]) -> Iterator[Sequence[Array]]:
    """The last run is the one that replays a CUDA graph."""
    yield from itertools.islice(results, 1)
    yield from collections.deque(results, maxlen=1)


@contextmanager
def _as_mismatch(test_input: TestInput, tolerances: Sequence[float]) -> Iterator[None]:
    try:
        yield
    except (InputError, BuildError) as error:
        raise MismatchError(test_input, error.summary, tolerances, isinstance(error, BrokenAssumption)) from error
