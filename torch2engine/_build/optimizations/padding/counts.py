"""Data-dependent counts, as symbolic sums that can be compared and bounded while the graph is rewritten."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ...._core.graph.ops import Ops

Size = int | ir.Value  # A value is an int64 vector of one element.


@dataclass(frozen=True, eq=False)
class Found:
    """How many rows an operator found, and its buffer's capacity. `usual` is the capacity at the largest inputs."""

    value: ir.Value
    capacity: Size
    usual: int


@dataclass(frozen=True)
class Least:
    """The smaller of a count and a number."""

    count: Count
    limit: int

    @property
    def capacity(self) -> int:
        return min(self.limit, self.count.usual) if self.count.has_fixed_capacity else self.limit

    usual = capacity


@dataclass(frozen=True)
class Count:
    """`constant`, plus each term times its factor. All buffers of one count have the same capacity."""

    terms: Mapping[Found | Least, int]
    constant: int = 0

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    @classmethod
    def of(cls, number: Count | Found | Least | int) -> Count:
        if isinstance(number, Count):
            return number
        return cls({}, number) if isinstance(number, int) else cls({number: 1})

    def __add__(self, other: Count | int) -> Count:
        other = Count.of(other)
        sums = {term: self.terms.get(term, 0) + other.terms.get(term, 0) for term in (*self.terms, *other.terms)}
        return Count({term: factor for term, factor in sums.items() if factor}, self.constant + other.constant)

    def __mul__(self, by: int) -> Count:
        return Count({term: factor * by for term, factor in self.terms.items() if by}, self.constant * by)

    def __sub__(self, other: Count | int) -> Count:
        return self + other * -1

    @property
    def is_never_negative(self) -> bool:
        return all(factor >= 0 for factor in (self.constant, *self.terms.values()))

    @property
    def has_fixed_capacity(self) -> bool:
        return all(isinstance(term.capacity, int) for term in self.terms)

    @property
    def usual(self) -> int:
        return self.constant + sum(term.usual * factor for term, factor in self.terms.items())

    def capacity(self, ops: Ops) -> Size:
        return self.usual if self.has_fixed_capacity else self._sum(ops, [term.capacity for term in self.terms])

    def value(self, ops: Ops) -> ir.Value:
        parts = [t.value if isinstance(t, Found) else ops.Min(t.count.value(ops), t.limit) for t in self.terms]
        return self._sum(ops, parts)

    def _sum(self, ops: Ops, parts: list[Size]) -> ir.Value:
        vectors = [ops.constant([part]) if isinstance(part, int) else part for part in parts]
        scaled = [v if by == 1 else ops.Mul(v, by) for v, by in zip(vectors, self.terms.values(), strict=True)]
        constant = [ops.constant([self.constant])] if self.constant or not scaled else []
        return functools.reduce(ops.Add, scaled + constant)
