"""Keeps weights and plans in an anonymous temporary file, so that they cost no host memory between uses."""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Protocol

_BLOCK = 16 << 20
_KEPT_IN_MEMORY = 16 << 20


def blocks(file: IO[bytes]) -> Iterator[bytes]:
    """The rest of a file, a bounded piece at a time."""
    return iter(lambda: file.read(_BLOCK), b"")


class Bytes(Protocol):
    """Bytes that may be kept anywhere. Iterating gives a bounded piece at a time."""

    @property
    def size(self) -> int: ...

    def read(self) -> bytes: ...

    def __iter__(self) -> Iterator[bytes]: ...


class Spool:
    """Append-only storage. The system removes its file with the last `Chunk`, or with the process."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, pieces: Iterable[bytes | memoryview]) -> Chunk:
        with self._lock:
            start = self._file.seek(0, 2)
            for piece in pieces:
                if len(piece) > _KEPT_IN_MEMORY:
                    self._file.rollover()
                self._file.write(piece)
            return Chunk(self, start, self._file.tell() - start)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


@dataclass(frozen=True)
class Chunk:
    """A run of bytes in a `Spool`."""

    spool: Spool
    offset: int
    size: int

    def read(self) -> bytes:
        return self.spool.read(self.offset, self.size)

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, self.size, _BLOCK):
            yield self.spool.read(self.offset + start, min(_BLOCK, self.size - start))

    def __deepcopy__(self, memo: object) -> Chunk:
        return self


class Deferred:
    """Bytes that are made at their first use."""

    def __init__(self, make: Callable[[], Bytes]) -> None:
        self._make = make

    @cached_property
    def _made(self) -> Bytes:
        return self._make()

    @property
    def size(self) -> int:
        return self._made.size

    def read(self) -> bytes:
        return self._made.read()

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._made)


@dataclass(frozen=True)
class InMemory:
    view: memoryview

    @property
    def size(self) -> int:
        return self.view.nbytes

    def read(self) -> bytes:
        return self.view.tobytes()

    def __iter__(self) -> Iterator[bytes]:
        return (self.view[start : start + _BLOCK].tobytes() for start in range(0, self.size, _BLOCK))


def spooled(data: bytes | memoryview) -> Chunk:
    return Spool().add([data])
