"""Keeps weights and plans in an anonymous temporary file, so that they cost no host memory between uses."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Protocol

from .files import writing_temporary_files

_BLOCK = 16 << 20
_KEPT_IN_MEMORY = 16 << 20
_ALIGNMENT = 64  # So that native code can compute on a mapped array in place.


def blocks(file: IO[bytes]) -> Iterator[bytes]:
    """The rest of a file, a bounded piece at a time."""
    return iter(lambda: file.read(_BLOCK), b"")


class Bytes(Protocol):
    """Bytes that may be kept anywhere. Iterating gives a bounded piece at a time."""

    @property
    def size(self) -> int: ...

    def read(self) -> bytes: ...

    def mapped(self) -> memoryview:
        """The bytes, without a copy unless they are few. They must not be written to."""

    def __iter__(self) -> Iterator[bytes]: ...


class Spool:
    """Append-only storage. The system removes its file with the last `Chunk`, or with the process."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()
        self._mapping: weakref.ref[mmap.mmap] | None = None  # Weak, as mapped pages count as the process's memory.
        self._size = 0
        weakref.finalize(self, _discard, self._file)

    def add(self, pieces: Iterable[bytes | memoryview]) -> Chunk:
        with self._lock:
            self._append(bytes(-self._size % _ALIGNMENT))
            start = self._size
            for piece in pieces:
                self._append(piece)
            return Chunk(self, start, self._size - start)

    def _append(self, piece: bytes | memoryview) -> None:
        with writing_temporary_files():
            if len(piece) > _KEPT_IN_MEMORY:
                self._file.rollover()
            self._file.seek(self._size)
            self._file.write(piece)
            self._file.flush()
            self._size = self._file.tell()

    def read(self, offset: int, size: int) -> bytes:
        """Through the mapping, because forked processes share the file's position."""
        return self.mapped(offset, size).tobytes()

    def mapped(self, offset: int, size: int) -> memoryview:
        """A read-only view of the file. Views share a mapping, as each mapping holds a file descriptor."""
        with self._lock:
            if self._size <= _KEPT_IN_MEMORY:
                self._file.seek(offset)
                return memoryview(self._file.read(size))
            mapping = None if self._mapping is None else self._mapping()
            if mapping is None or len(mapping) < offset + size:
                mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
                self._mapping = weakref.ref(mapping)
            return memoryview(mapping)[offset : offset + size]


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing tries once more to write what a full disk has refused.
        file.close()


@dataclass(frozen=True)
class Chunk:
    """A run of bytes in a `Spool`."""

    spool: Spool
    offset: int
    size: int

    def read(self) -> bytes:
        return self.spool.read(self.offset, self.size)

    def mapped(self) -> memoryview:
        return self.spool.mapped(self.offset, self.size)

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

    def mapped(self) -> memoryview:
        return self._made.mapped()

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

    def mapped(self) -> memoryview:
        return self.view

    def __iter__(self) -> Iterator[bytes]:
        return (self.view[start : start + _BLOCK].tobytes() for start in range(0, self.size, _BLOCK))


def spooled(data: bytes | memoryview) -> Chunk:
    return Spool().add([data])
