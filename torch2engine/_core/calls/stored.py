"""Sample calls, kept in a temporary file so that any number of them fits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import overload

from ..arrays import Array, StoredArray
from ..storage.spool import Spool


class StoredCalls(Sequence[Sequence[Array]]):
    """Each call is read when it is asked for. A slice reads nothing."""

    def __init__(self, calls: Iterable[Sequence[Array | StoredArray]] = ()) -> None:
        spool = Spool()
        self._calls = [[a if isinstance(a, StoredArray) else StoredArray.of(a, spool) for a in call] for call in calls]

    def __len__(self) -> int:
        return len(self._calls)

    @overload
    def __getitem__(self, index: int) -> Sequence[Array]: ...

    @overload
    def __getitem__(self, index: slice) -> StoredCalls: ...

    def __getitem__(self, index: int | slice) -> Sequence[Array] | StoredCalls:
        if isinstance(index, slice):
            part = StoredCalls()
            part._calls = self._calls[index]
            return part
        return [stored.read() for stored in self._calls[index]]
