"""Running the original again with a top-k's tied scores in the order that another result has them.

Rows cannot simply be paired up where each place adds something of its own, as a detector's learned queries do.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .._core.arrays import Array, Shape, is_float
from .ties import Ranking, Ties

_MOST_MOVED = 0.25  # Of the places. Each guess at them costs a run of the original.
_STANDS_OUT = 0.01  # Of the largest distance. A moved row changes the others a little, where they attend to it.


def in_the_order_of(
    actual: Sequence[Array], expected: Sequence[Array], failing: Sequence[int], ties: Ties
) -> Iterator[Sequence[Array]]:
    """The original's outputs for each likely order, of each ranking that all the `failing` outputs derive from.

    The order is only a guess, made from the rows. The caller's comparison with these outputs is the proof.
    """
    for ranking in reversed(ties.of(failing[0])):
        if isinstance(ranking, Ranking) and ranking.is_tied and all(ranking in ties.of(each) for each in failing):
            places = ranking.indices.shape
            shown = [n for n in failing if is_float(expected[n]) and expected[n].shape[: len(places)] == places]
            if shown and all(expected[n].shape == actual[n].shape for n in shown):
                yield from _replays(ranking, {n: actual[n] for n in shown}, expected, ties)


def _replays(
    ranking: Ranking, shown: dict[int, Array], expected: Sequence[Array], ties: Ties
) -> Iterator[Sequence[Array]]:
    """Tries each place that stands out with its neighbours in the ranking, and keeps the one whose row is closest."""
    places, indices = ranking.indices.shape, ranking.indices
    closest = _distances(expected, shown, places)
    limit = max(ties.tolerance**2, _STANDS_OUT * closest.max())
    moved = closest > limit
    if not 0 < moved.sum() <= max(2, _MOST_MOVED * moved.size):
        return
    for neighbours in ranking.alternatives(np.zeros(())):
        guess = np.where(moved, neighbours, ranking.indices)
        if (guess == ranking.indices).all() or not (outputs := ties.replay(ranking.key, guess)):
            continue
        distances = _distances(outputs, shown, places)
        is_closer = moved & (distances < closest)
        indices, closest = np.where(is_closer, guess, indices), np.where(is_closer, distances, closest)
        is_settled = is_closer.any() and (closest <= limit).all() and ranking.are_valid(indices)
        if is_settled and (outputs := ties.replay(ranking.key, indices)):
            yield outputs


def _distances(outputs: Sequence[Array], shown: dict[int, Array], places: Shape) -> Array:
    """For each place, the squared error of its row, relative to an average row and summed over the outputs."""
    total = np.zeros(places)
    for number, actual in shown.items():
        if outputs[number].shape != actual.shape:
            return np.full(places, np.inf)
        want, got = (np.nan_to_num(a.astype(np.float64), posinf=0, neginf=0) for a in (outputs[number], actual))
        total += np.square(want - got).reshape(*places, -1).sum(-1) * total.size / max(np.square(want).sum(), 1e-30)
    return total
