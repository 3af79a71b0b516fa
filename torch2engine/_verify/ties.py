"""The choices in a run of the original that rounding could have turned the other way, and the outputs behind each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._core.arrays import Array, is_float
from .._core.comparison import OUTLIER, ordinary_values

_NEIGHBOURS = 64
_TIE = 2  # Values this many tolerances apart, relative to their root mean square, are a near-tie.
_OFFSETS = (1, -1, 2, -2, 3, -3, 4, 5, 6)  # The places in a ranking that an element is tried from, beside its own.

Key = int | str  # Names an operator in one run: its number among those that choose, or its result in a graph.
Step = Callable[[Array], Array]


def overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, of boxes given by two corners."""
    a, b = first.astype(np.float64), second.astype(np.float64)
    common = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    return common / np.maximum(sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b)) - common, 1e-12)


def _sizes(values: Array) -> tuple[float, float]:
    """The root mean square and the largest magnitude. Both are 0 for integers, which rounding does not change."""
    ordinary = ordinary_values(values).astype(np.float64) if is_float(values) else np.zeros(0)
    return (float(np.sqrt(np.mean(ordinary**2))), float(np.abs(ordinary).max())) if ordinary.size else (0.0, 0.0)


def within(first: Array, second: Array, margin: Array | float) -> Array:
    with np.errstate(invalid="ignore"):
        return (first == second) | (np.abs(first - second) <= margin)


@dataclass(eq=False)
class Choice:
    """One operator that picks, orders or rounds. `exact` and `near` count the elements that its ties can change."""

    key: Key
    exact: int = 0
    near: int = 0

    @property
    def is_close(self) -> bool:
        """Whether rounding could change its result."""
        return bool(self.exact or self.near)

    def alternatives(self, actual: Array) -> Iterator[Array]:
        """Results that differ from the operator's own only at ties. `actual` is the output in question."""
        return iter(())


@dataclass(eq=False, kw_only=True)
class Threshold(Choice):
    """A comparison or a rounding. `low` and `high` are its results with all ties turned one way, and the other."""

    low: Array
    high: Array

    def alternatives(self, actual: Array) -> Iterator[Array]:
        return iter((self.low, self.high))


@dataclass(eq=False, kw_only=True)
class Order(Choice):
    """Puts rows in order. `scores` has those of its result, a row for each list. Scores `reach` apart may swap."""

    scores: Array
    reach: float
    is_tied: bool


@dataclass(eq=False, kw_only=True)
class Suppression(Order):
    """NMS. `rivals` says that it chose between overlapping boxes at one score."""

    threshold: float
    rivals: bool
    is_close = property(lambda self: True)


@dataclass(eq=False, kw_only=True)
class Ranking(Order):
    """A sort, a top-k or an argmax. `indices` are its result, with `axis` kept, and `margin` is each one's leeway."""

    values: Array
    indices: Array
    axis: int
    largest: bool
    margin: Array

    def _picked(self, indices: Array) -> Array:
        return np.take_along_axis(self.values, indices, self.axis).astype(np.float64)

    def are_valid(self, indices: Array) -> bool:
        inside = ((indices >= 0) & (indices < self.values.shape[self.axis])).all()
        return bool(inside and np.diff(np.sort(indices, self.axis), axis=self.axis).all())

    def rules_out(self, expected: Array, actual: Array) -> bool:
        """Whether an output holds these indices, and has one that is out of range, repeated or not tied."""
        if is_float(expected) or expected.shape != actual.shape or not np.array_equal(expected, self.indices):
            return False
        return not (self.are_valid(actual) and within(self._picked(actual), self._picked(expected), self.reach).all())

    def alternatives(self, actual: Array) -> Iterator[Array]:
        own = self._picked(self.indices)
        for candidate in self._candidates(actual):
            yield np.where(within(self._picked(candidate), own, self.margin), candidate, self.indices)

    def _candidates(self, actual: Array) -> Iterator[Array]:
        """The output itself, where it could be these indices or the first of them, and then each one's neighbours."""
        given = actual.reshape(self.indices.shape) if actual.size == self.indices.size else actual
        fits = given.ndim == self.indices.ndim and all(np.less_equal(given.shape, self.indices.shape))
        if fits and self.are_valid(given.astype(np.int64)):
            candidate = self.indices.copy()
            candidate[tuple(map(slice, given.shape))] = given
            yield candidate
        order = np.argsort(self.values.astype(np.float64) * (-1 if self.largest else 1), self.axis, kind="stable")
        places = np.arange(self.indices.shape[self.axis])
        for offset in _OFFSETS:
            if len(places) + offset > 0 and offset < order.shape[self.axis]:
                yield order.take(places + offset, self.axis, mode="clip")


@dataclass
class Ties:
    """The choices of one run. Each `add` method gives its choice's bit, or 0 if the choice needs no following.

    Whoever watches the run passes these bits on from each operator's operands to its results, so that `behind` has
    the choices that each output derives from. `replay` gives the outputs with one choice's result replaced, and
    `nearby` gives them on perturbed inputs. Both give nothing if the original then fails.
    """

    tolerance: float
    choices: list[Choice] = field(default_factory=list)
    behind: Sequence[int] = ()
    replay: Callable[[Key, Array], Sequence[Array]] = lambda key, result: ()
    nearby: Sequence[Callable[[], Sequence[Array]]] = ()

    def of(self, output: int) -> list[Choice]:
        """The choices that an output derives from, in the order in which they ran."""
        return [choice for place, choice in enumerate(self.choices) if self.behind[output] >> place & 1]

    def _add(self, choice: Choice) -> int:
        self.choices.append(choice)
        return 1 << len(self.choices) - 1

    def _margin(self, values: Array, rms: float) -> Array:
        """How far rounding may have moved each of these values."""
        return OUTLIER * self.tolerance * np.maximum(np.nan_to_num(np.abs(values), posinf=0), rms) * bool(rms)

    def add_ranking(self, key: Key, values: Array, indices: Array, axis: int, largest: bool) -> int:
        """`indices` are those of the largest or the smallest values along an axis."""
        if values.ndim == 0 or indices.size == 0:
            return 0
        axis, (rms, peak) = axis % values.ndim, _sizes(values)
        indices = indices.astype(np.int64).reshape(*values.shape[:axis], -1, *values.shape[axis + 1 :])
        count, wide = indices.shape[axis], values.astype(np.float64)
        leading = np.sort(np.moveaxis(wide, axis, -1) * (-1 if largest else 1))[..., : count + 1]
        equal = leading[..., 1:] == leading[..., :-1]
        close = within(leading[..., 1:], leading[..., :-1], _TIE * self.tolerance * rms)
        # The first of equal maxima is well defined; the order of equals in a top-k is not.
        exact, near = 2 * int(equal.sum()) * (count > 1), min(count, 2) * int(close.sum()) * is_float(values)
        picked, reach = np.take_along_axis(wide, indices, axis), OUTLIER * self.tolerance * peak
        scores = np.moveaxis(picked, axis, -1).reshape(-1, count)
        if not (exact or near):
            return self._add(Order(key, scores=scores, reach=reach, is_tied=False)) if count > 1 else 0
        margin = np.minimum(self._margin(picked, rms), reach)
        return self._add(
            Ranking(
                key,
                exact,
                near,
                scores=scores,
                reach=reach,
                is_tied=count > 1,
                values=values,
                indices=indices,
                axis=axis,
                largest=largest,
                margin=margin,
            )
        )

    def add_suppression(self, key: Key, boxes: Array, scores: Array, kept: Array, threshold: float) -> int:
        """`scores` has one for each box, and `kept` those of the result."""
        (rms, peak), order, rivals = _sizes(scores), np.argsort(scores.astype(np.float64)), False
        boxes, scores = boxes[order], scores[order].astype(np.float64)
        for apart in range(1, min(len(scores), _NEIGHBOURS)):
            tied = within(scores[apart:], scores[:-apart], _TIE * self.tolerance * rms)
            rivals |= bool((tied & (overlaps(boxes[apart:], boxes[:-apart]) > threshold)).any())
        reach, kept = OUTLIER * self.tolerance * peak, kept.astype(np.float64)[None]
        return self._add(Suppression(key, scores=kept, reach=reach, is_tied=True, threshold=threshold, rivals=rivals))

    def add_comparison(self, key: Key, left: Array, right: Array, result: Array) -> int:
        """`result` says where one side is greater than the other."""
        if _is_whole(left) and _is_whole(right):
            return 0
        rms = max((_sizes(side)[0] for side in (left, right) if side.size == max(left.size, right.size)), default=0)
        left, right = left.astype(np.float64), right.astype(np.float64)
        if not (near := int(within(left, right, _TIE * self.tolerance * rms).sum())):
            return 0
        tied, holds = within(left, right, self._margin(left, rms)), result.astype(bool)
        return self._add(Threshold(key, near=near, low=holds & ~tied, high=holds | tied))

    def add_rounding(self, key: Key, values: Array, step: Step, result: Array) -> int:
        """`step` rounds to whole numbers as the operator does. A tie changes an element by at most one."""
        if _is_whole(values):
            return 0
        wide = values.astype(np.float64)
        margin = np.minimum(self._margin(wide, _sizes(values)[0]), 0.999)
        low, high = step(wide - margin), step(wide + margin)
        if not (tied := np.isfinite(wide) & (low != high)).any():
            return 0
        with np.errstate(invalid="ignore"):
            low, high = (np.where(tied, side, result).astype(result.dtype) for side in (low, high))
        return self._add(Threshold(key, near=values.size, low=low, high=high))


def _is_whole(values: Array) -> bool:
    """Whole numbers are masks, counts or the result of an earlier rounding, and have no rounding error of their own."""
    return not is_float(values) or bool((values == np.round(values.astype(np.float64))).all())
