"""Opening files with clear errors, and writing them so that a reader sees the old one or the new one."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ...errors import InputError, LoadError

PathLike = str | os.PathLike[str]

_PLAN_SIGNATURES = (b"ftrt", b"ptrt", b"vtrt")
_ZIP = "a zip archive. Unpack it first."


@contextmanager
def replacing(path: PathLike, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete. A `durable` one is flushed to the disk first."""
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        try:
            with draft.open("xb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Any earlier file there is unchanged.") from error


def opened(path: PathLike) -> IO[bytes]:
    try:
        return open(path, "rb")
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error


def is_plan(file: IO[bytes]) -> bool:
    return _head(file).startswith(_PLAN_SIGNATURES)


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(256)
    file.seek(0)
    return head


def explain_file(file: IO[bytes]) -> str | None:
    """What a file is, and what to do about it, if it is one of those that get passed by mistake."""
    head = _head(file)
    checkpoint = "a PyTorch checkpoint. Load it into its nn.Module, and pass that to torch2engine.convert."
    if not head:
        return "empty. Export or copy it again."
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer. Run `git lfs pull` to fetch the real file."
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "a web page. Download the raw file instead."
    if head.startswith(b"PK\x03\x04"):
        ours = b"torch2engine" in head
        return (
            "a saved .t2e model. Open it with torch2engine.load." if ours else checkpoint if b".pkl" in head else _ZIP
        )
    if (head[0] == 0x80 and head[1:2] in b"\x02\x03\x04\x05") or head[8:10] == b'{"':
        return checkpoint
    if head.startswith(b"\x1f\x8b"):
        return "compressed with gzip. Unpack it first."
    if is_plan(file):
        return "a raw TensorRT plan."
    return None
