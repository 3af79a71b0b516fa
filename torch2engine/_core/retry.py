"""The one retry loop: what an attempt chooses, how it can fail, and what to try after each kind of failure."""

from __future__ import annotations

import enum
import functools
import math
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..errors import BuildError, Error, ExportError, VerificationError, brief
from .progress import Clock, log

if TYPE_CHECKING:
    from .._verify.verifier import MismatchError

MOST_BUILDS = 6  # For one exporter's graph.
_NARROW_MISS = 1.5  # Tolerances.
_ACCUMULATES = "Matmuls and deep convolutions accumulate in float32, as the previous attempt did not verify."
_STAGES = (ExportError, BuildError, VerificationError)

_Result = TypeVar("_Result")
_Method = TypeVar("_Method", bound=Callable[..., Any])


class Reduce(enum.IntEnum):
    """Which layers run in reduced precision, from the most to none."""

    DEFAULT = enum.auto()
    COMPUTE_OPS = enum.auto()  # Matmuls, convolutions and recurrent layers, but not the elementwise steps between.
    PLAIN_OPS = enum.auto()  # Of those, the kinds that every TensorRT builds in that type.
    ACCURATE_OPS = enum.auto()  # Of those, all but the ones that cause the most error.
    NOTHING = enum.auto()


@dataclass(frozen=True)
class Strategy:
    """The choices of one attempt. `notes` say why they differ from the defaults."""

    exporter: str
    simplify: bool = True
    optimize: bool = True  # Optimization passes and static profiles.
    switched: frozenset[str] = frozenset()  # The optimization passes that tuning turns on or off.
    raised: frozenset[str] = frozenset()  # The axes that start at the smallest size seen, and not at 1.
    reduce: Reduce = Reduce.DEFAULT
    tf32: bool = True
    both_branches: bool = False  # Whether an If with a matmul or convolution computes both of its branches.
    float32_accumulation: bool = False  # Whether float16 matmuls and deep convolutions accumulate in float32.
    is_inexact: bool = False  # Whether an attempt so far has failed verification.
    misses: tuple[MismatchError, ...] = ()  # Those by which layers are ranked for ACCURATE_OPS.
    notes: tuple[str, ...] = ()


class Failure(enum.Enum):
    NOT_APPLICABLE = enum.auto()  # The exporter does not suit the model.
    EXPORT = enum.auto()  # There is no graph, or it does not hold for all the shapes that it must.
    ONNXSIM = enum.auto()
    UNKNOWN_OPERATOR = enum.auto()
    PARSE = enum.auto()
    BUILD = enum.auto()
    TIMEOUT = enum.auto()
    SMALL_SIZE = enum.auto()  # Only below the smallest size that the samples have.
    ROUNDING = enum.auto()
    COMPUTE_ROUNDING = enum.auto()  # Rounding in the matmuls and convolutions is enough to explain it.
    WRONG = enum.auto()


@dataclass(frozen=True)
class InUse:
    """What a failed attempt really used, so that no retry turns off something that was not on."""

    optimizations: bool = False
    reduced: bool = False
    mixed: bool = False  # Whether layers can go to float32 one by one. Not so if the model mixes types itself.
    tf32: bool = False
    branches: bool = False
    float16: bool = False  # On a GPU, where TensorRT may accumulate in it.
    lowered: frozenset[str] = frozenset()  # The axes whose minimum to raise next.


@dataclass(eq=False)
class AttemptFailed(Exception):
    """A failure that a retry may overcome. `explain` gives an `error`; it is slow, so it waits for the last."""

    kind: Failure
    error: type[Error]
    summary: str
    explain: Callable[[], Error]
    in_use: InUse = field(default_factory=InUse)
    mismatch: MismatchError | None = None
    winner: str = ""  # The exporter to go on with, where the cache knows it.

    @classmethod
    def of(cls, kind: Failure, error: Error, in_use: InUse | None = None, winner: str = "") -> AttemptFailed:
        stage = next(stage for stage in _STAGES if isinstance(error, stage))
        return cls(kind, stage, str(error), lambda: error, in_use or InUse(), winner=winner)

    def __str__(self) -> str:
        """One line, for lists of attempts. The remedies are left to the error."""
        lines = (line.strip().removeprefix("- ") for line in self.summary.splitlines())
        return brief(" ".join(line for line in lines if not line.startswith("Remedy: ")), 300)


def _changed(strategy: Strategy, failure: AttemptFailed, note: str, **changes: Any) -> Strategy:
    is_inexact = strategy.is_inexact or failure.mismatch is not None
    return replace(strategy, notes=(*strategy.notes, f"{note} {failure}"), is_inexact=is_inexact, **changes)


def _without_onnxsim(strategy: Strategy, failure: AttemptFailed) -> Strategy | None:
    note = "The graph from onnxsim was dropped:"
    return _changed(strategy, failure, note, simplify=False) if strategy.simplify else None


def _without_optimizations(strategy: Strategy, failure: AttemptFailed) -> Strategy | None:
    note = "The graph has no optimization passes or static profiles, as it failed with them."
    return _changed(strategy, failure, note, optimize=False) if failure.in_use.optimizations else None


def _without_tf32(strategy: Strategy, failure: AttemptFailed) -> Strategy | None:
    note = "TF32 is off, as it did not verify."
    return _changed(strategy, failure, note, tf32=False) if failure.in_use.tf32 and strategy.tf32 else None


def _both_branches(strategy: Strategy, failure: AttemptFailed) -> Strategy | None:
    did_not_run = failure.mismatch is not None and isinstance(failure.mismatch.__cause__, BuildError)
    applies = (did_not_run or failure.kind is Failure.BUILD) and failure.in_use.branches and not strategy.both_branches
    note = "Both branches of each If are computed, as TensorRT could not build or run the engine otherwise."
    return _changed(strategy, failure, note, both_branches=True) if applies else None


def _float32_accumulation(strategy: Strategy, failure: AttemptFailed) -> Strategy | None:
    may_help = failure.mismatch is not None and failure.mismatch.passes_simulation and not failure.mismatch.overflowed
    is_untried = strategy.reduce is Reduce.DEFAULT and not strategy.float32_accumulation
    applies = may_help and is_untried and failure.in_use.float16
    return _changed(strategy, failure, _ACCUMULATES, float32_accumulation=True) if applies else None


def _raise_minimum(strategy: Strategy, failure: AttemptFailed) -> Strategy | None:
    axes = failure.in_use.lowered - strategy.raised
    note = (
        f"The minimum of {' and '.join(sorted(axes))} is the smallest size seen, as the engine failed with a "
        "minimum of 1."
    )
    return _changed(strategy, failure, note, raised=strategy.raised | axes) if axes else None


def _reduce_only(layers: Reduce, note: str, strategy: Strategy, failure: AttemptFailed) -> Strategy | None:
    applies = failure.in_use.reduced if layers is Reduce.NOTHING else failure.in_use.mixed
    if not applies or strategy.reduce >= layers:
        return None
    is_inexact = failure.mismatch is not None  # TF32 is no more exact than float16.
    outcome = "did not verify" if is_inexact else "did not build"
    tf32 = strategy.tf32 and not (is_inexact and layers is Reduce.NOTHING)
    # Beside layers in float32, the casts that ask for float32 accumulation can make TensorRT-RTX give NaN.
    notes = tuple(each for each in strategy.notes if not each.startswith(_ACCUMULATES))
    strategy = replace(strategy, float32_accumulation=False, notes=notes)
    return _changed(strategy, failure, f"{note}, as the previous attempt {outcome}.", reduce=layers, tf32=tf32)


_compute_ops = functools.partial(_reduce_only, Reduce.COMPUTE_OPS, "Elementwise layers stay in float32")
_plain_ops = functools.partial(
    _reduce_only, Reduce.PLAIN_OPS, "Only ordinary matmuls and convolutions use reduced precision"
)
_all_float32 = functools.partial(_reduce_only, Reduce.NOTHING, "All layers stay in float32")


def _accurate_ops(strategy: Strategy, failure: AttemptFailed) -> Strategy | None:
    """Applies a second time after a narrow miss, as the simulation that chooses the layers is only an estimate."""
    miss, before = failure.mismatch, strategy.misses
    if miss is None or miss in before:
        return None
    if strategy.reduce is Reduce.ACCURATE_OPS and len(before) == 1 and miss.error <= _NARROW_MISS * miss.tolerance:
        return _changed(strategy, failure, "More of those layers stay in float32.", misses=(*before, miss))
    changed = _reduce_only(Reduce.ACCURATE_OPS, "The layers with the most error stay in float32", strategy, failure)
    return changed and replace(changed, misses=(miss,))


_Remedies = Sequence[Callable[[Strategy, AttemptFailed], Strategy | None]]
_FOR_ROUNDING: _Remedies = [_accurate_ops, _all_float32, _without_tf32, _without_optimizations]
# The first remedy that applies is tried. When none is left, the next exporter is.
_REMEDIES: dict[Failure, _Remedies] = {
    Failure.ONNXSIM: [_without_onnxsim],
    Failure.PARSE: [_without_optimizations, _plain_ops, _without_onnxsim, _all_float32],
    Failure.BUILD: [_without_optimizations, _raise_minimum, _plain_ops, _both_branches, _without_onnxsim, _all_float32],
    Failure.SMALL_SIZE: [_raise_minimum, _without_optimizations, _without_onnxsim],
    Failure.ROUNDING: [_float32_accumulation, _compute_ops, *_FOR_ROUNDING],
    Failure.COMPUTE_ROUNDING: [_float32_accumulation, *_FOR_ROUNDING],
    Failure.WRONG: [_both_branches, _without_optimizations, _without_onnxsim, _all_float32, _without_tf32],
}


def next_strategy(strategy: Strategy, failure: AttemptFailed, builds: int) -> Strategy | None:
    """What to try next with the same exporter. No change is tried twice, so the choices do not multiply."""
    if builds >= MOST_BUILDS:
        return None
    remedies = list(_REMEDIES.get(failure.kind, ()))
    if builds == MOST_BUILDS - 1 and remedies:
        remedies.insert(0, _all_float32)
    return next(filter(None, (remedy(strategy, failure) for remedy in remedies)), None)


class Budget:
    """The deadline that retries, fallback and diagnosis share. It binds from the first failure on."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.binds = False
        self._deadline = time.monotonic() + (seconds or math.inf)

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic() if self.binds else math.inf

    @property
    def is_spent(self) -> bool:
        return self.left <= 0

    def limit(self, timeout: float | None) -> float | None:
        """A stage's own time limit, or what is left if that is less."""
        return timeout if self.left > (timeout or math.inf) or self.left == math.inf else max(self.left, 0.001)

    def __str__(self) -> str:
        return f"time_budget={self.seconds:g} s ran out, so nothing more was tried. Pass a larger one, or None."


def memoised(method: _Method) -> _Method:
    """Makes a stage run once for each set of arguments, whether it succeeds or fails."""

    @functools.wraps(method)
    def once(self: Any, *args: Any) -> Any:
        known, key = vars(self).setdefault("_memo", {}), (method.__name__, *args)
        if key not in known:
            try:
                known[key] = method(self, *args)
            except AttemptFailed as failure:
                known[key] = failure
        if isinstance(known[key], AttemptFailed):
            raise known[key]
        return known[key]

    return once  # type: ignore[return-value]


@dataclass(frozen=True)
class Found(Generic[_Result]):
    """`failures` has one for each exporter that was given up."""

    result: _Result
    strategy: Strategy
    failures: dict[str, AttemptFailed]


def search(
    attempt: Callable[[Strategy], _Result],
    first_choices: Sequence[Strategy],
    budget: Budget,
    clock: Clock,
    after_wrong_graphs: Collection[str] = (),
) -> Found[_Result]:
    """Calls `attempt` until it succeeds, or raises the explained error.

    `first_choices` has one strategy for each exporter. Those in `after_wrong_graphs` differ from the first only in
    what they capture, so they are skipped where TensorRT was at fault.
    """
    failures: dict[str, AttemptFailed] = {}
    for first in first_choices:
        kinds = [failure.kind for failure in failures.values()]
        winners = {failure.winner for failure in failures.values() if failure.winner}
        if winners and first.exporter not in winners:
            continue
        if first.exporter in after_wrong_graphs and kinds and kinds[0] not in (Failure.EXPORT, Failure.WRONG):
            continue
        notes = tuple(f"The {name} exporter's graph was not used: {failure}" for name, failure in failures.items())
        strategy: Strategy | None = replace(first, notes=notes)
        seen: list[AttemptFailed] = []
        while strategy is not None and not budget.is_spent:
            start = clock.begin_attempt()
            try:
                result = attempt(strategy)
            except AttemptFailed as failure:
                _let_go(failure)
                if failure.kind is Failure.NOT_APPLICABLE:
                    break
                budget.binds = True
                if failure not in seen:  # Otherwise the change made no difference to the graph, and nothing was built.
                    log.info("An attempt failed (%s): %s", failure.kind.name.lower(), failure)
                    clock.end_attempt(start, describe(strategy), str(failure))
                    seen.append(failure)
                strategy = next_strategy(strategy, failure, len(seen))
            else:
                clock.end_attempt(start, describe(strategy), "")
                return Found(result, strategy, failures)
        failures.update({first.exporter: max(seen, key=_telling)} if seen else {})
        if budget.is_spent or any(failure.kind is Failure.TIMEOUT for failure in seen):
            break
    raise _final_error(failures, budget, clock)


def describe(strategy: Strategy) -> str:
    """The exporter, and each choice that is not the default."""
    layers = {
        Reduce.COMPUTE_OPS: "elementwise layers in float32",
        Reduce.PLAIN_OPS: "only ordinary matmuls and convolutions in reduced precision",
        Reduce.ACCURATE_OPS: "the least accurate layers in float32",
        Reduce.NOTHING: "all in float32",
    }
    choices = {
        strategy.exporter: True,
        "no onnxsim": not strategy.simplify,
        "no optimizations": not strategy.optimize,
        f"{' and '.join(sorted(strategy.raised))} not from 1": bool(strategy.raised),
        layers.get(strategy.reduce, ""): strategy.reduce in layers,
        "float32 accumulation": strategy.float32_accumulation,
        "no TF32": not strategy.tf32,
    }
    return ", ".join(choice for choice, is_made in choices.items() if is_made)


def _let_go(error: BaseException | None) -> None:
    """Frees what the failed attempt's frames hold, above all its engine on the GPU."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _telling(failure: AttemptFailed) -> tuple[object, ...]:
    """The best failure to explain came furthest, with the fewest choices of ours that could be to blame."""
    used, is_real = failure.in_use, failure.kind not in (Failure.TIMEOUT, Failure.SMALL_SIZE, Failure.ONNXSIM)
    return is_real, _STAGES.index(failure.error), not used.reduced, not used.tf32, not used.optimizations


def _final_error(failures: dict[str, AttemptFailed], budget: Budget, clock: Clock) -> Error:
    """The error of the exporter that came furthest, with a word on the others."""
    if not failures:
        return ExportError(str(budget))
    best = max(failures, key=lambda name: _telling(failures[name])[:2])
    if budget.is_spent:
        error = failures[best].error(f"{failures[best].summary}\n{budget}")
    else:
        with clock("diagnose"):
            error = failures[best].explain()
    others = [f"With the {name} exporter: {failure}" for name, failure in failures.items() if name != best]
    error.args = ("\n".join([str(error), *others]),)
    one_path = (name for name, failure in failures.items() if failure.mismatch and failure.mismatch.leaves_the_path)
    error._right_on_the_samples = next(one_path, "").partition(" ")[0]
    return error
