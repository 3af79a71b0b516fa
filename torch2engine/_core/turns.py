"""Controlling threads: making them take turns around their waits for a child process, and interrupting them."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Turn(threading.local):
    lock: threading.Lock | None = None


_turn = _Turn()


@contextmanager
def taking_turns(lock: threading.Lock) -> Iterator[None]:
    with lock:
        _turn.lock = lock
        try:
            yield
        finally:
            _turn.lock = None


@contextmanager
def letting_others_run() -> Iterator[None]:
    """Does nothing in a thread that does not take turns."""
    if (lock := _turn.lock) is None:
        yield
        return
    lock.release()
    try:
        yield
    finally:
        lock.acquire()


def raise_in(thread: int, error: type[BaseException]) -> None:
    """Interrupts the Python code of the thread with this identifier."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))
