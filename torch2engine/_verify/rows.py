"""Comparing detections and other ranked rows whose order may differ."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .._core.arrays import Array, is_float
from .._core.comparison import OUTLIER, column_scales
from .ties import Order, Suppression, Ties, overlaps, within

_MOST_ROWS = 6000
_MOST_COLUMNS = 32  # Enough to tell rows apart. All columns are compared once the rows are paired.
_FIRST_COLUMNS = 4  # Those that vary most rule out nearly all rows, at little cost.
_MOST_UNPAIRED = 0.1


@dataclass(frozen=True)
class Matched:
    """For each output that shares the rows, its expected and actual rows in one order."""

    pairs: dict[int, tuple[Array, Array]]
    note: str


@dataclass(frozen=True)
class _Layout:
    """The outputs that share rows, and their expected shapes. Rows lie along the last of the first `depth` axes."""

    shapes: dict[int, tuple[int, ...]]
    depth: int

    def lists(self, outputs: Sequence[Array]) -> list[list[Array]]:
        """For each item of the batch, a matrix for each member. Empty if these outputs have no such rows."""
        depth, found = self.depth, [outputs[member] for member in self.shapes]
        lead = found[0].shape[:depth]
        wanted = [(*shape[: depth - 1], lead[-1], *shape[depth:]) for shape in self.shapes.values()]
        if [array.shape for array in found] != wanted or not 0 < lead[-1] <= _MOST_ROWS:
            return []
        batch = math.prod(lead[:-1])
        return [[array.reshape(batch, lead[-1], -1)[item] for array in found] for item in range(batch)]

    def nearby(self, ties: Ties, item: int) -> Iterator[list[Array]]:
        for run in ties.nearby:
            if (outputs := run()) and (lists := self.lists(outputs)):
                yield lists[item]


@dataclass(frozen=True)
class _Causes:
    """The rankings and NMS behind one list of rows, which is number `item` of `batch`."""

    tolerance: float
    orders: Sequence[Order]
    item: int
    batch: int

    @property
    def suppressions(self) -> list[Suppression]:
        return [each for each in self.orders if isinstance(each, Suppression)]

    def scores(self, rows: int) -> Iterator[tuple[Array, float]]:
        """The scores that may have put these rows in order, and how far apart two of them may be to swap.

        The rows may be the first of one ranking's result, or the results of the last few rankings joined together.
        """
        for order in self.orders:
            lists, length = order.scores.shape
            if length >= rows and self.batch % lists == 0:
                own = order.scores[[self.item]] if lists == self.batch else order.scores
                yield from ((scores[:rows], order.reach) for scores in own)
        for first in range(len(self.orders)):
            if sum(order.scores.size for order in self.orders[first:]) == self.batch * rows:
                joined = np.concatenate([order.scores.reshape(-1) for order in self.orders[first:]])
                yield joined.reshape(self.batch, rows)[self.item], max(order.reach for order in self.orders[first:])


def compare_as_rows(
    expected: Sequence[Array], actual: Sequence[Array], index: int, ties: Ties, tried: set[object]
) -> Matched | None:
    """Pairs up the rows of output `index`, together with those of the outputs that have as many.

    Only outputs that derive from a tied ranking or from NMS take part. Rows lie along one of the first three axes, and
    may change places only at tied scores. A row may lack a partner only where its score ties with the last one kept,
    NMS decided on it by a hair, or the original itself gains or loses it on a perturbed input.
    `tried` collects the groups of outputs that have no such pairing, so that none is searched twice.
    """
    behind = [[each for each in ties.of(member) if isinstance(each, Order)] for member in range(len(expected))]
    tied = {each for each in behind[index] if each.is_tied}
    for depth in range(1, 1 + min(3, expected[index].ndim, actual[index].ndim)):
        lead = expected[index].shape[:depth], actual[index].shape[:depth]
        shapes = {
            member: want.shape
            for member, (want, got) in enumerate(zip(expected, actual, strict=True))
            if (want.shape[:depth], got.shape[:depth]) == lead
            and want.shape[depth:] == got.shape[depth:]
            and tied.intersection(behind[member])
        }
        layout, group = _Layout(shapes, depth), (depth, tuple(shapes), tuple(behind[index]))
        if index not in shapes or group in tried:
            continue
        if not (wants := layout.lists(expected)) or not (gots := layout.lists(actual)):
            continue
        orders = (
            _pair(
                wants[item],
                gots[item],
                _Causes(ties.tolerance, behind[index], item, len(wants)),
                layout.nearby(ties, item),
            )
            for item in range(len(wants))
        )
        found = list(filter(None, itertools.takewhile(bool, orders)))
        if len(found) == len(wants):
            pairs = {
                member: tuple(
                    np.concatenate([side[item][place][order[s]] for item, order in enumerate(found)]).reshape(
                        -1, *shapes[member][depth:]
                    )
                    for s, side in enumerate((wants, gots))
                )
                for place, member in enumerate(shapes)
            }
            left = len(found) * (lead[0][-1] + lead[1][-1]) - 2 * sum(len(order[0]) for order in found)
            note = "has tied rows in another order" + (f", and {left} that a tie kept or dropped" if left else "")
            return Matched(pairs, note)  # type: ignore[arg-type]
        tried.add(group)
    return None


def _table(arrays: Sequence[Array]) -> Array:
    return np.hstack([a[:, :: max(1, a.shape[1] // _MOST_COLUMNS)].astype(np.float64) for a in arrays])


def _scaler(wants: Sequence[Array], tolerance: float) -> Callable[[Sequence[Array]], Array]:
    """Makes tables in whose units two rows that are the same differ by at most 1 in every column."""
    units = [
        np.maximum(OUTLIER * tolerance * column_scales(w), 1e-9) if is_float(w) else np.full(w.shape[1], 0.5)
        for w in wants
    ]
    # Mask constants and infinities all become one value beyond the others.
    limits = _table([np.full((1, w.shape[1]), 4 + 2 / (OUTLIER * tolerance) if is_float(w) else np.inf) for w in wants])
    divisors = _table([unit[None] for unit in units])

    def table(arrays: Sequence[Array]) -> Array:
        with np.errstate(over="ignore"):
            return np.nan_to_num(_table(arrays) / divisors).clip(-limits, limits)

    return table


def _partners(want: Array, got: Array) -> tuple[Array, Array] | None:
    """The row of `got` for each of `want`, or -1, and which of `got` are left. None if too many have no partner."""
    free, partners = np.ones(len(got), bool), np.full(len(want), -1)
    most, lost = max(2, _MOST_UNPAIRED * len(want)), 0
    telling = np.argsort(-want.std(0))[:_FIRST_COLUMNS]
    first = got[:, telling]
    for row, values in enumerate(want):
        near = np.flatnonzero(free & (np.abs(first - values[telling]) <= 1).all(1))
        distances = np.abs(got[near] - values).max(1)
        if distances.min(initial=np.inf) <= 1:
            partners[row] = near[distances.argmin()]
            free[partners[row]] = False
        elif (lost := lost + 1) > most:
            return None
    return None if free.sum() > most or lost == len(want) else (partners, free)


def _pair(
    wants: Sequence[Array], gots: Sequence[Array], causes: _Causes, nearby: Iterable[Sequence[Array]]
) -> tuple[Array, Array] | None:
    table = _scaler(wants, causes.tolerance)
    want, got = table(wants), table(gots)
    floats = np.flatnonzero(_table([np.full((1, w.shape[1]), is_float(w)) for w in wants])[0])
    ordered = {sign: [c for c in floats if (sign * np.diff(want[:, c]) >= 0).all()] for sign in (1, -1)}
    in_order = [(sign, c) for sign in ordered for c in ordered[sign]] if len(want) > 3 else []
    if any((np.maximum.accumulate(sign * got[:, c]) - sign * got[:, c] > 1).any() for sign, c in in_order):
        return None
    if (found := _partners(want, got)) is None:
        return None
    partners, added = found
    paired = partners >= 0
    shows_scores = any(2 * len(np.unique(want[:, c])) > len(want) for _, c in in_order)
    if not (shows_scores or _moved_within_ties(want, got, partners, causes)):
        return None
    boxes = next(
        ((w[:, :4], g[:, :4]) for w, g in zip(wants, gots, strict=True) if is_float(w) and w.shape[1] in (4, 5, 6)),
        None,
    )
    for lost, extra in _unexplained(want, got, ~paired, added, map(table, nearby)):
        if not (lost.any() or extra.any()) or any(
            _are_ties(want[:, c], got[:, c], lost, extra, boxes, causes) for c in ordered[-1]
        ):
            return np.flatnonzero(paired), partners[paired]
    return None


def _moved_within_ties(want: Array, got: Array, partners: Array, causes: _Causes) -> bool:
    """Whether each paired row of `got` stands in a place whose score ties with its own, by one of the rankings."""
    places = np.flatnonzero(partners >= 0)
    rows = places[np.argsort(partners[places])]  # The rows of `want`, in the order in which `got` has them.
    moved = [(place, row) for place, row in zip(places, rows, strict=True) if place != row]

    def explains(scores: Array, reach: float) -> bool:
        # Rows that are nearly alike may have been paired crosswise, so any row at a tied score will do.
        return all(
            (np.abs(want[within(scores, scores[place], reach)] - got[partners[row]]) <= 1).all(1).any()
            for place, row in moved
            if not within(scores[place], scores[row], reach)
        )

    return any(itertools.starmap(explains, causes.scores(len(want))))


def _unexplained(
    want: Array, got: Array, lost: Array, added: Array, nearby: Iterable[Array]
) -> Iterator[tuple[Array, Array]]:
    """The lost and the added rows, and then those that no perturbed run so far has lost or added too.

    A tie in an earlier selection, such as a detector's proposals, changes a row anywhere in the result.
    """
    yield lost, added
    for other in nearby:
        if (found := _partners(want, other)) is not None:
            partners, gained = found
            lost, added = lost & (partners >= 0), added.copy()
            added[added] = ~(np.abs(got[added, None] - other[gained]) <= 1).all(2).any(1)
            yield lost, added


def _are_ties(
    want: Array, got: Array, lost: Array, added: Array, boxes: tuple[Array, Array] | None, causes: _Causes
) -> bool:
    """Whether ties explain the rows that only one side has. `want` and `got` are the scores."""
    margin, turned = 2 / OUTLIER, 0
    if boxes is not None and causes.suppressions:
        sides = ((want, boxes[0], lost, got, boxes[1]), (got, boxes[1], added, want, boxes[0]))
        explained = [_suppressed_by_a_hair(*side, margin, causes) for side in sides]
        lost, added, turned = lost & ~explained[0], added & ~explained[1], sum(each.sum() for each in explained)
    # What is left must lie at or beyond the end of the other list.
    if (want[lost] > got[-1] + margin).any() or (got[added] > want[-1] + margin).any():
        return False
    left = np.concatenate([want[lost], got[added]])
    if len(left) <= turned:
        return True
    # A row more or less takes only a score at the threshold, but swapping the last row for another takes a tie there.
    at_the_end = bool((left <= left.min() + margin).all())
    return at_the_end and (not (lost.any() and added.any()) or bool(want[-2] - want[-1] <= margin))


def _suppressed_by_a_hair(
    scores: Array, boxes: Array, loose: Array, other_scores: Array, others: Array, margin: float, causes: _Causes
) -> Array:
    """The loose boxes that overlap one on the other side by just about NMS's threshold, or by more at a tied score."""
    overlap = overlaps(boxes[loose][:, None], others[None])
    gap = other_scores - scores[loose][:, None]
    explained = np.zeros(len(boxes), bool)
    rivals = any(each.rivals for each in causes.suppressions)
    for threshold in {each.threshold for each in causes.suppressions}:
        borderline = (np.abs(overlap - threshold) <= 2 * causes.tolerance) & (gap > margin)
        # Two boxes at one score may be one box that moved, so the original must have had such a tie itself.
        swapped = (overlap > threshold) & (np.abs(gap) <= margin) & rivals
        explained[loose] |= (borderline | swapped).any(1)
    return explained
