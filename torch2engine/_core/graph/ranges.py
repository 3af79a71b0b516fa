"""The magnitudes that a PyTorch run saw, by the place in the model's code that computed them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from .origin import Origin


class Magnitude(NamedTuple):
    """The absolute maximum of a tensor. Where several tensors share an entry, the least and the greatest of theirs.

    `low` leaves out tensors that are all zero.
    """

    low: float
    high: float

    @classmethod
    def spanning(cls, parts: Iterable[Magnitude]) -> Magnitude:
        lows, highs = zip(cls(0.0, 0.0), *parts, strict=True)
        return cls(min(filter(None, lows), default=0.0), max(highs))

    @classmethod
    def largest(cls, parts: Iterable[Magnitude]) -> Magnitude:
        """For one tensor over several calls, or for a tensor that holds several."""
        return cls(*map(max, zip(cls(0.0, 0.0), *parts, strict=True)))


# A submodule, a line of source, and an ONNX operator in lower case. None stands for any.
Place = tuple[str | None, str | None, str | None]
OPERAND = "operand"  # In place of an operator, for a tensor that a line reads. It only bounds the results from above.


class RecordedRanges:
    def __init__(self) -> None:
        self._seen: dict[Place, Magnitude] = {}

    def add_run(self, maxima: Iterable[tuple[Place, float]]) -> None:
        """Takes the absolute maximum of each tensor that one run computed."""
        found: dict[Place, set[Magnitude]] = {}
        for (submodule, line, operator), maximum in maxima:
            for place in ((submodule, line, operator), (submodule, line, None), (submodule, None, None), (None,) * 3):
                found.setdefault(place, set()).add(Magnitude(0.0 if operator == OPERAND else maximum, maximum))
        for place, values in found.items():
            now = Magnitude.spanning(values)
            self._seen[place] = Magnitude.largest([now, self._seen.get(place, now)])

    def at_line(self, origin: Origin, operator: str) -> Magnitude | None:
        """Of a node's result: that of the same operator on its line, or else of everything on that line."""
        line = origin.submodule, origin.location
        return self._seen.get((*line, operator.lower())) or self._seen.get((*line, None))

    def around(self, origin: Origin) -> Magnitude | None:
        """For a node whose line PyTorch did not run, as a decomposition's: that of its submodule, or of the model."""
        return self._seen.get((origin.submodule, None, None)) or self._seen.get((None, None, None))
