"""Keeping the host memory of an engine's compiled kernels small.

On some GPUs TensorRT-RTX compiles kernels for each new shape, and its cache keeps 32 MB of the compiler's for each.
A cache that is read back from the first one's bytes takes about 1 MB for each, so it replaces the first.
None is ever thrown out: compiling it again would cost memory that does not come back.
The cache also keeps about 2 MB of plans for each shape, which are not in its bytes. So reading it back frees those.
"""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .._core.gpu.tensorrt import ContextFactory

_QUICKEST_COMPILATION = 0.05  # Seconds. A run that took less has compiled nothing.
MOST_SHAPES = 512  # Those that one cache serves.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


class Kernels:
    """An engine's kernel cache. Callers hold the compile lock, and drop contexts from an earlier `factory`."""

    def __init__(self, factory: ContextFactory) -> None:
        self.factory = factory
        self._size = len(factory.serialized())
        self._unpaid = self._cost = 0.0
        self._slowest_without_compiling = 0.0
        self.shapes: set[object] = set()

    def after_run(self, seconds: float) -> bool:
        """Replaces the factory once compiling has taken as long as that does, or it has served too many `shapes`.

        Says whether it did.
        """
        if len(self.shapes) > MOST_SHAPES:
            self._replace(self.factory.serialized())
            return True
        if seconds < _QUICKEST_COMPILATION + self._slowest_without_compiling:
            return False
        with returning_memory():  # The cache's bytes are as large as all of its kernels.
            return self._replace_if_grown(seconds)

    def _replace_if_grown(self, seconds: float) -> bool:
        start, stored = time.perf_counter(), self.factory.serialized()
        has_grown, self._size = len(stored) > self._size, max(self._size, len(stored))
        if has_grown:
            self._unpaid += seconds
        else:  # Reading the cache's size takes up to 0.1 s, which a slow engine must not pay at every call.
            self._slowest_without_compiling = seconds
        if not has_grown or self._unpaid < self._cost:
            return False
        self._replace(stored)
        self._unpaid, self._cost = 0.0, time.perf_counter() - start
        return True

    def _replace(self, stored: bytes) -> None:
        self.factory = self.factory.with_kernels(stored)
        # Reading a cache back may change its size. If that counted as growth, each new context would end its own cache.
        self._size = max(self._size, len(self.factory.serialized()))
        self.shapes.clear()


@contextmanager
def returning_memory() -> Iterator[None]:
    """Returns memory freed inside the block to the system. glibc would keep up to 64 MB for each compiler thread."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "malloc_trim"):
        yield
        return
    is_ours = not any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if is_ours:
        libc.mallopt(_TRIM_THRESHOLD, 128 << 10)
    try:
        yield
    finally:
        libc.malloc_trim(0)
        if is_ours:  # Where glibc itself puts them once it has seen blocks as large as the compiler's.
            libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
            libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
