"""Opening files with clear errors, and writing them so that a reader sees the old one or the new one."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ...errors import EnvironmentProblem, InputError, LoadError

PathLike = str | os.PathLike[str]

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PLAN_SIGNATURES = (b"ftrt", b"ptrt", b"vtrt")
_ZIP = "a zip archive. Unpack it first."


def as_path(path: PathLike) -> Path:
    """With `~` expanded, which Python never does, and a shell does not after `--flag=`."""
    return Path(os.path.expanduser(path))


def no_temporary_space(error: OSError) -> EnvironmentProblem:
    folder = f" in {tempfile.tempdir}" if tempfile.tempdir else ""
    return EnvironmentProblem(
        f"Cannot write a temporary file{folder}: {error.strerror}. Free disk space there, or set TMPDIR to a folder "
        "with room for a few times the model's weights."
    )


@contextmanager
def writing_temporary_files() -> Iterator[None]:
    """Says what to do about a temporary folder that is full, missing or read-only."""
    try:
        yield
    except OSError as error:
        raise no_temporary_space(error) from error


@contextmanager
def reporting_a_full_disk() -> Iterator[None]:
    """Replaces any error that a full disk has led to, so that the model or its file is not blamed for it."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not (isinstance(cause, OSError) and cause.errno in DISK_FULL):
            cause = cause.__context__
        if cause is None:
            raise
        raise no_temporary_space(cause) from cause


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Its name is chosen before it is made, so that Ctrl-C at no moment leaves it behind."""
    with writing_temporary_files():
        folder = Path(tempfile.gettempdir(), f"torch2engine-{uuid.uuid4().hex}")
    try:
        with writing_temporary_files():
            folder.mkdir(0o700)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(path: PathLike, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete, and has the permissions of the file that was there.

    A symbolic link stays, and its target is replaced. A file that is not `durable` is a temporary one, and is not
    flushed to the disk.
    """
    try:
        if as_path(path).exists() and not as_path(path).is_file():  # A device or a pipe must not be replaced.
            with as_path(path).open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(as_path(path)))
        draft = target.with_name(f".{uuid.uuid4().hex}.part")
        mode = 0o600 if target.exists() else 0o666
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                _copy_permissions(target.stat(), draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        if not durable:
            raise no_temporary_space(error) from error
        raise InputError(f"Cannot write {path}: {error.strerror}. Any earlier file there is unchanged.") from error


def _copy_permissions(earlier: os.stat_result, path: Path) -> None:
    """The owner and the group are copied where this user may set them. Another group gets no access."""
    now = path.stat()
    for owner in (-1, earlier.st_uid) if (now.st_uid, now.st_gid) != (earlier.st_uid, earlier.st_gid) else ():
        with suppress(OSError):
            os.chown(path, owner, earlier.st_gid)
    denied = 0 if path.stat().st_gid == earlier.st_gid else stat.S_IRWXG
    with suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(stat.S_IMODE(earlier.st_mode) & ~denied)


def opened(path: PathLike) -> IO[bytes]:
    try:
        return open(as_path(path), "rb")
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
