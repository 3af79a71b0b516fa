"""Running Python's garbage collector less often during a conversion."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 50_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """A graph is millions of small objects, and at the default threshold their collection is a fifth of the work."""
    before = gc.get_threshold()
    is_ours = 0 < before[0] < _ALLOCATIONS  # Otherwise the user, or another conversion, has set it.
    if is_ours:
        gc.set_threshold(_ALLOCATIONS, *before[1:])
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(*before)
