"""Counting the choices in a run of the original that rounding could have turned the other way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._core.arrays import Array, is_float

_NEIGHBOURS = 64


def overlaps(first: Array, second: Array) -> Array:
    """Intersection over union, of boxes given by two corners."""
    a, b = first.astype(np.float64), second.astype(np.float64)
    common = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    return common / np.maximum(sum((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b)) - common, 1e-12)


@dataclass
class Ties:
    """`exact` and `near` count elements. `ranks` says that an order or a selection had ties; `rounds`, a rounding.

    `overlaps` has the thresholds of NMS, and `rivals` says that it chose between overlapping boxes at one score.
    `nearby` gives the original's results on perturbed inputs, where some of its close choices do turn.
    """

    tolerance: float
    exact: int = 0
    near: int = 0
    ranks: bool = False
    rounds: bool = False
    overlaps: set[float] = field(default_factory=set)
    rivals: bool = False
    nearby: Sequence[Callable[[], Sequence[Array]]] = ()

    def _margin(self, values: Array) -> float:
        finite = values[np.isfinite(values)]
        return 2 * self.tolerance * float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0

    def add_ranking(self, values: Array, axis: int, count: int | None, largest: bool) -> None:
        """The `count` largest or smallest along an axis, or all of them in order."""
        if values.ndim == 0 or values.size == 0:
            return
        margin = self._margin(values.astype(np.float64)) if is_float(values) else 0.0
        ordered = np.sort(np.moveaxis(values.astype(np.float64), axis, -1) * (-1 if largest else 1))
        leading = ordered[..., : None if count is None else count + 1]
        with np.errstate(invalid="ignore"):
            equal, close = leading[..., 1:] == leading[..., :-1], np.diff(leading) <= margin
        moved = 1 if count == 1 else 2
        if count != 1:  # The first of equal maxima is well defined; the order of equals in a top-k is not.
            self.exact += moved * int(equal.sum())
        self.near += moved * int(close.sum()) * is_float(values)
        self.ranks |= count != 1 and bool((equal | close).any())

    def add_suppression(self, boxes: Array, scores: Array, threshold: float) -> None:
        self.add_ranking(scores, 0, None, True)
        self.overlaps.add(threshold)
        self.ranks = True
        order = np.argsort(scores.astype(np.float64))
        boxes, scores = boxes[order], scores[order].astype(np.float64)
        for apart in range(1, min(len(scores), _NEIGHBOURS)):
            tied = scores[apart:] - scores[:-apart] <= self._margin(scores)
            self.rivals |= bool((tied & (overlaps(boxes[apart:], boxes[:-apart]) > threshold)).any())

    def add_threshold(self, left: Array, right: Array) -> None:
        if is_float(left) and left.size:
            with np.errstate(invalid="ignore"):
                gaps = np.abs(left.astype(np.float64) - right.astype(np.float64))
            self.near += int((gaps <= self._margin(left.astype(np.float64))).sum())
