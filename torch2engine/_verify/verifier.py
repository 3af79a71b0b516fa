"""Running a candidate beside the original, on the samples and across the profiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._core.arrays import Array
from .._core.calls.probes import Sizes, resized_calls, sizes_between
from .._core.calls.spec import BrokenAssumption, Contract, corner, show_sizes
from .._core.comparison import Verdict, compare_arrays
from .._core.graph.element_types import precision_of
from .._core.graph.graph import Graph
from ..errors import BuildError, InputError, VerificationError
from .compare import compare_draws, compare_outputs
from .perturbed import nudged_results
from .reference import Original, OriginalFailedError
from .ties import Ties

Run = Callable[[Sequence[Array]], Sequence[Array]]
Accept = Callable[[Sequence[Array], Sequence[Array]], bool]

LARGEST_PROBE = 1 << 28
_DRAWS = 6
# Later runs replay a CUDA graph with other kernels, and a kernel with a race can be right the first time.
_GPU_RUNS = 6


@dataclass(frozen=True)
class Trial:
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

    def __init__(self, trial: Trial, problem: str, tolerance: float, refused: bool = False) -> None:
        super().__init__(f"On {trial.label}: {problem}")
        self.trial = trial
        self.tolerance = tolerance
        self.refused = refused

    @property
    def leaves_the_path(self) -> bool:
        """Whether only a made-up call was refused, for taking another way through the model's Python code."""
        check = getattr(self.__cause__, "check", None)
        return self.refused and not self.trial.is_sample and (check is None or check.kind != "bound")


def default_tolerance(graph: Graph, tf32: bool) -> float:
    if graph.operators & {"QuantizeLinear", "DequantizeLinear"}:
        return 1.5e-1
    types = {precision_of(graph), *(spec.dtype for spec in graph.contract.outputs)}
    return max({"bfloat16": 5e-2, "float16": 1e-2}.get(dtype, 5e-3 if tf32 else 1e-3) for dtype in types)


@dataclass(frozen=True)
class Judge:
    """`tolerance` and `accept` are the user's, where given. Of `calls`, the first `samples` are not made up.

    With `may_decline`, a graph may refuse made-up shapes that break its conditions.
    """

    original: Original
    calls: Sequence[Sequence[Array]]
    samples: int
    tolerance: float | None = None
    accept: Accept | None = None
    allows_tf32: bool = True
    may_decline: bool = False

    def tolerance_for(self, graph: Graph, on_gpu: bool) -> float:
        return self.tolerance or default_tolerance(graph, self.allows_tf32 and (on_gpu or self.original.on_gpu))

    def verify(self, run: Run, graph: Graph, on_gpu: bool) -> Findings:
        findings = Findings(self.tolerance_for(graph, on_gpu))
        trials = itertools.chain(self._sample_trials(graph.contract), self._probes(graph.contract, findings.unchecked))
        return self._try_all(run, graph.contract, trials, findings, _GPU_RUNS if on_gpu else 1)

    def recheck(self, run: Run, graph: Graph, on_gpu: bool, tolerance: float | None = None) -> Findings:
        """Each sample once, for an engine that has been verified before."""
        findings = Findings(tolerance or self.tolerance_for(graph, on_gpu))
        return self._try_all(run, graph.contract, self._sample_trials(graph.contract), findings, 1)

    def _try_all(
        self, run: Run, contract: Contract, trials: Iterator[Trial], findings: Findings, runs: int
    ) -> Findings:
        for trial in trials:
            try:
                verdicts = self.judge(run, trial, contract, findings.tolerance, runs)
            except MismatchError as mismatch:
                check = mismatch.__cause__.check if isinstance(mismatch.__cause__, BrokenAssumption) else None
                if self.may_decline and mismatch.leaves_the_path:
                    findings.unchecked.append(f"{trial.label}: it runs in PyTorch. {mismatch.__cause__}")
                    continue
                # Made-up data may take another branch or pass a bound. The check has then done its job.
                if trial.is_sample or check is None or not check.on_data or check.kind == "value":
                    raise
                findings.unchecked.append(f"{trial.label}: its made-up data was refused. {check.message}")
                continue
            findings.checked.append(trial.label)
            for spec, verdict, expected in zip(contract.outputs, verdicts, trial.expected, strict=True):
                findings.errors[spec.name] = max(findings.errors.get(spec.name, 0.0), verdict.error)
                note = verdict.note or (
                    "was empty, which proves little" if trial.is_sample and not expected.size else ""
                )
                if note and (line := f"{spec.name} {note}") not in findings.notes:
                    findings.notes.append(line)
        if not findings.checked:
            raise VerificationError(
                f"Nothing could be verified. {findings.unchecked[0]} Give an example, or pass verify=False."
            )
        return findings

    def judge(self, run: Run, trial: Trial, contract: Contract, tolerance: float, runs: int = 1) -> list[Verdict]:
        previous: Sequence[Array] = ()
        for _ in range(runs):
            try:
                actual = run(trial.arrays)
            except (InputError, BuildError) as error:
                raise MismatchError(trial, error.summary, tolerance, isinstance(error, BrokenAssumption)) from error
            if not previous or not (self.original.is_random or all(map(np.array_equal, previous, actual))):
                verdicts = self._compare(trial, actual, contract, tolerance)
            previous = actual
        return verdicts

    def _compare(self, trial: Trial, actual: Sequence[Array], contract: Contract, tolerance: float) -> list[Verdict]:
        def find_ties() -> Ties:
            nearby = (
                nudged_results(self.original, trial.arrays, trial.expected, tolerance) if self.accept is None else ()
            )
            return replace(self.original.ties(trial.arrays, tolerance), nearby=nearby)

        verdicts = compare_outputs(trial.expected, actual, tolerance, self.tolerance is None, find_ties)
        if self.accept is not None:
            if not self.accept(trial.expected, actual):
                raise MismatchError(trial, "the verify function returned False.", tolerance)
            return [
                Verdict(v.error if math.isfinite(v.error) else 0.0, note="was judged by the verify function")
                for v in verdicts
            ]
        if self.original.is_random and any(verdict.problem for verdict in verdicts):
            runs = [trial.expected, *(self.original.run(trial.arrays) for _ in range(_DRAWS - 1))]
            for index, draws in enumerate(zip(*runs, strict=True)):
                if verdicts[index].problem and any(compare_arrays(draws[0], d, tolerance / 4).problem for d in draws):
                    verdicts[index] = compare_draws(draws, actual[index])
        for spec, verdict in zip(contract.outputs, verdicts, strict=True):
            if verdict.problem:
                raise MismatchError(trial, f"{spec.name!r} {verdict.problem}.", tolerance)
        return verdicts

    def require_accepted(self, run: Run, call: Sequence[Array], contract: Contract) -> None:
        """Only that the graph's conditions and checks let the call through."""
        try:
            if contract.conditions or contract.checks:
                run(call)
        except InputError as error:  # A layer may fail on a frozen size before its check is reached.
            trial = Trial("a sample", call, self.original.run(call), True)
            raise MismatchError(trial, error.summary, 1.0, isinstance(error, BrokenAssumption)) from error

    def probe(self, contract: Contract, options: Sequence[Sizes], what: str) -> Trial | str:
        """A trial at the first of these sizes that the original takes, or why there is none."""
        reason = ""
        for sizes in options:
            label = f"{what} ({show_sizes(sizes)})" if sizes else what
            if sum(math.prod(spec.sized(sizes)) for spec in contract.inputs) > LARGEST_PROBE:
                reason = reason or f"{label}: its inputs would have more than {LARGEST_PROBE:,} elements."
                continue
            for arrays in resized_calls(contract, self.calls, sizes):
                try:
                    return Trial(label, arrays, self.original.run(arrays), is_sample=False)
                except OriginalFailedError as error:
                    reason = reason or f"{label}: the original does not take the made-up input ({error})."
        return reason

    def _sample_trials(self, contract: Contract) -> Iterator[Trial]:
        for number, call in enumerate(self.calls[: self.samples], 1):
            sizes = contract.sizes_of(call)
            label = ("the example" if number == 1 else f"call {number}") + (f" ({show_sizes(sizes)})" if sizes else "")
            try:
                expected = self.original.run(call)
            except OriginalFailedError as error:
                raise InputError(f"The original model cannot be run on {label}: {error}") from error
            yield Trial(label, call, expected, is_sample=True)

    def _probes(self, contract: Contract, unchecked: list[str]) -> Iterator[Trial]:
        seen = [contract.sizes_of(call) for call in self.calls]
        done = seen[: self.samples]
        for profile in contract.profiles:
            points: dict[str, list[Sizes]]
            points = {"the smallest shapes": [corner(profile, 0)], "the largest shapes": [corner(profile, 2)]}
            points = {what: options for what, options in points.items() if profile and options[0] not in done}
            between = sizes_between(profile, [*seen, *contract.pinned])
            points["a size in between" if profile else "other values"] = between
            if self.may_decline and profile:
                points["a size on the samples' grid"] = between[1:]
            for what, options in points.items():
                trial = self.probe(contract, options, what)
                if isinstance(trial, str):
                    unchecked.append(trial)
                else:
                    done.append(contract.sizes_of(trial.arrays))
                    yield trial
        for sizes in (sizes for sizes in contract.pinned if sizes not in done):  # Each has kernels of its own.
            trial = self.probe(contract, [sizes], "a shape with static speed")
            if isinstance(trial, str):
                unchecked.append(trial)
            else:
                yield trial
