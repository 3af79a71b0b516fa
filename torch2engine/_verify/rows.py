"""Comparing detections and other ranked rows whose order may differ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._arrays import Array, is_float

_MOST_ROWS = 6000
_MOST_COLUMNS = 32  # Enough to tell rows apart. All columns are compared once the rows are paired.
_SLACK = 5


@dataclass(frozen=True)
class Matched:
    """For each output that shares the rows, its expected and actual rows in one order."""

    pairs: dict[int, tuple[Array, Array]]
    note: str


def compare_as_rows(expected: Sequence[Array], actual: Sequence[Array], index: int, tolerance: float) -> Matched | None:
    """Pairs up the rows of output `index`, together with those of the outputs that have as many.

    Rows lie along the first axis, or along the second under a batch axis. A row may lack a partner only where its
    score ties with the last one kept, and scores that the original gives in order must come in that order.
    """
    for depth in (1, 2):
        lead = expected[index].shape[:depth], actual[index].shape[:depth]
        if len(lead[0]) < depth or lead[0][:-1] != lead[1][:-1] or not 0 < min(lead[0][-1], lead[1][-1]) <= _MOST_ROWS:
            continue
        members = [
            member
            for member, (want, got) in enumerate(zip(expected, actual, strict=True))
            if (want.shape[:depth], got.shape[:depth]) == lead and want.shape[depth:] == got.shape[depth:]
        ]
        if index not in members:
            continue
        batch = math.prod(lead[0][:-1])
        wants, gots = (
            [side[member].reshape(batch, rows[-1], -1) for member in members]
            for side, rows in zip((expected, actual), lead, strict=True)
        )
        orders = [_pair([w[b] for w in wants], [g[b] for g in gots], tolerance) for b in range(batch)]
        found = [order for order in orders if order is not None]
        if len(found) == batch:
            pairs = {
                member: tuple(np.concatenate([side[b][found[b][s]] for b in range(batch)]) for s, side in enumerate(sides))
                for member, *sides in zip(members, wants, gots, strict=True)
            }
            left = batch * max(lead[0][-1], lead[1][-1]) - sum(len(order[0]) for order in found)
            note = "has tied rows in another order" + (f", and {left} others at the cut-off" if left else "")
            return Matched(pairs, note)  # type: ignore[arg-type]
    return None


def _table(arrays: Sequence[Array], scales: Sequence[float]) -> Array:
    spaced = [array[:, :: max(1, array.shape[1] // _MOST_COLUMNS)] for array in arrays]
    return np.nan_to_num(np.hstack([a.astype(np.float64) / scale for a, scale in zip(spaced, scales, strict=True)]))


def _pair(wants: Sequence[Array], gots: Sequence[Array], tolerance: float) -> tuple[Array, Array] | None:
    # In these units, two rows that are the same differ by at most 1 in every column.
    peaks = [float(np.abs(np.nan_to_num(want.astype(np.float64), posinf=0, neginf=0)).max(initial=0)) for want in wants]
    scales = [_SLACK * tolerance * peak or 1e-9 if is_float(want) else 0.5 for want, peak in zip(wants, peaks, strict=True)]
    want, got = _table(wants, scales), _table(gots, scales)
    floats = _table([np.full_like(array, is_float(array), np.float64) for array in wants], [1] * len(wants))[0] > 0
    scores = [c for c in np.flatnonzero(floats) if len(want) > 1 and (np.diff(want[:, c]) <= 0).all() and want[0, c] > want[-1, c]]
    rising = [c for c in np.flatnonzero(floats) if len(want) > 2 and (np.diff(want[:, c]) >= 0).all()]
    shared = min(len(want), len(got))
    if len(want) > 3 and any(np.abs(want[:shared, c] - got[:shared, c]).max() > 1 for c in (*scores, *rising)):
        return None

    free = np.ones(len(got), bool)
    partners = np.full(len(want), -1)
    for row, values in enumerate(want):
        distances = np.where(free, np.abs(got - values).max(1), np.inf)
        if distances.min() <= 1:
            partners[row] = distances.argmin()
            free[partners[row]] = False
    paired = partners >= 0
    loose = np.vstack([want[~paired], got[free]])
    if len(loose):
        at_cut_off = any((np.abs(loose[:, c] - min(want[-1, c], got[-1, c])) <= 2 / _SLACK).all() for c in scores)
        if not at_cut_off or np.count_nonzero(~paired) > max(1, 0.1 * len(want)) or free.sum() > max(1, 0.1 * len(want)):
            return None
        if not any(_tied_at_the_end(want[:, c], got[:, c]) for c in scores):
            return None
    return np.flatnonzero(paired), partners[paired]


def _tied_at_the_end(want: Array, got: Array) -> bool:
    """Swapping the last row for another takes a tie there. A row more or less takes only a score at the threshold."""
    return len(want) != len(got) or bool(abs(want[-1] - want[-2]) <= 2 / _SLACK)
