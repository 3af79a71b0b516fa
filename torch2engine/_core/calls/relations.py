"""Axes whose size follows from others. Such an axis is named by its formula, as in "past + 1" or "2*frames"."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

_TERM = re.compile(r"([+-])\s*(?:(\d{1,9})\s*\*\s*)?([^\s+*-]+)(?:\s*\*\s*(\d{1,9}))?\s*")


@functools.lru_cache(maxsize=1024)
def _terms(formula: str) -> tuple[dict[str, int], int] | None:
    """The factor of each axis, and the constant."""
    factors: dict[str, int] = {}
    constant, text, at = 0, "+" + formula.strip(), 0
    while at < len(text):
        if (match := _TERM.match(text, at)) is None:
            return None
        factor = int(match[1] + "1") * int(match[2] or 1) * int(match[4] or 1)
        if match[3].isdecimal():
            constant += factor * int(match[3])
        else:
            factors[match[3]] = factors.get(match[3], 0) + factor
        at = match.end()
    return (factors, constant) if factors and min(factors.values()) > 0 else None


def follows_from(name: str, axes: Container[str]) -> bool:
    """Whether the name is a formula of other axes among these."""
    terms = _terms(name)
    return terms is not None and all(axis in axes and axis != name for axis in terms[0])


def size_of(name: str, sizes: Mapping[str, int]) -> int:
    if name in sizes or (terms := _terms(name)) is None:
        return sizes[name]
    return sum(factor * sizes[axis] for axis, factor in terms[0].items()) + terms[1]


def expanded(expression: Any, related: Container[str]) -> Any:
    """A condition's expression, with the formulas written out."""
    if isinstance(expression, list):
        return [expression[0], *(expanded(operand, related) for operand in expression[1:])]
    if not isinstance(expression, str) or expression not in related or (terms := _terms(expression)) is None:
        return expression
    return ["+", terms[1], *(["*", factor, axis] for axis, factor in terms[0].items())]


def formulas_for(axis: str, calls: Sequence[Mapping[str, int]]) -> Iterator[str]:
    """Those of other axes that give this one's size in every call, the simplest first."""
    first, others = calls[0], [name for name in calls[0] if name != axis and len({each[name] for each in calls}) > 1]
    bases = [*others, *(f"{a} + {b}" for a, b in itertools.combinations(others, 2))]
    bases += [
        f"{first[axis] // first[name]}*{name}" for name in others if first[name] and first[axis] >= 2 * first[name]
    ]
    offsets = {base: first[axis] - size_of(base, first) for base in bases if follows_from(base, first) or base in first}
    for base, offset in sorted(offsets.items(), key=lambda each: each[1] != 0):
        formula = f"{base} + {offset}" if offset else base
        if (
            offset >= 0
            and formula not in first
            and _terms(formula)
            and all(size_of(formula, each) == each[axis] for each in calls)
        ):
            yield formula
