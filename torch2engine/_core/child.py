"""Running native code in a child process, so that an abort or a hang there cannot take the caller with it."""

from __future__ import annotations

import importlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from ..errors import brief
from .paths import PACKAGE_ROOT
from .storage.files import writing_temporary_files
from .turns import letting_others_run

Message = dict[str, Any]
Send = Callable[[Message], None]

# A fresh interpreter rather than multiprocessing, which would run the user's main script again.
_BOOT = (
    "import json, sys; job = json.loads(sys.stdin.readline()); sys.path[:] = job['path']; "
    "from torch2engine._core.child import serve; serve(job)"
)


class ChildDiedError(Exception):
    """The child ended, or was ended, before it gave a result."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


def run_in_child(
    module: str, job: Message, timeout: float, on_event: Send = lambda _: None, stop: threading.Event | None = None
) -> Message:
    """Calls `module.work(job, send)` in a new process and gives its result. It ends with this call, or at `stop`."""
    request = {"path": [*map(os.path.abspath, sys.path), str(PACKAGE_ROOT.parent)], "module": module, "job": job}
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    with writing_temporary_files():
        log = tempfile.TemporaryFile()  # noqa: SIM115
    with log:
        command = [sys.executable, "-I", "-c", _BOOT]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0)
        assert child.stdin is not None and child.stdout is not None
        reader = threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True)
        try:
            reader.start()
            child.stdin.write(json.dumps(request).encode() + b"\n")
            with letting_others_run():
                result = _listen(lines, timeout, on_event, stop or threading.Event())
            if result is None:
                child.wait(10)
        finally:
            child.kill()
            child.wait()
            child.stdin.close()
        if result is not None:
            return result
        log.seek(max(0, log.seek(0, 2) - 600))
        last_words = brief(log.read().decode(errors="replace").replace("\n", " "), 600)
    raise ChildDiedError(_describe_exit(child.returncode) + (f': "{last_words}"' if last_words else ""))


def _forward(pipe: Any, lines: queue.SimpleQueue[bytes]) -> None:
    with pipe, open(pipe.fileno(), "rb", closefd=False) as buffered:
        for line in buffered:
            lines.put(line)
    lines.put(b"")


def _listen(lines: queue.SimpleQueue[bytes], timeout: float, on_event: Send, stop: threading.Event) -> Message | None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not stop.is_set():
        try:
            line = lines.get(timeout=0.1)  # Short waits let Ctrl-C through on Windows.
        except queue.Empty:
            continue
        if not line.endswith(b"\n"):
            return None
        message: Message = json.loads(line)
        if "result" in message:
            return dict(message["result"])
        on_event(message)
    raise ChildDiedError(f"did not finish within {timeout:g} s", timed_out=True)


def _describe_exit(code: int) -> str:
    names = {-number.value: number.name for number in signal.Signals}
    return f"crashed ({names.get(code, f'exit status {code}')})"


def serve(request: Message) -> None:
    """The child's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    lock = threading.Lock()

    def send(message: Message) -> None:
        with lock:
            print(json.dumps(message), file=channel, flush=True)

    def leave_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    work = importlib.import_module(request["module"]).work
    threading.Thread(target=leave_with_parent, daemon=True).start()
    send({"result": work(request["job"], send)})
