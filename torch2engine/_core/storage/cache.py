"""Finished engines on disk, by a digest of all that went into them. Imports no torch.

An entry is a .t2e file. It appears by a rename, so processes need no lock, and its checksums show any damage.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs

from ... import __version__
from ...errors import Error, InputError
from ..gpu import cuda
from ..gpu.tensorrt import TensorRTVariant
from ..paths import PACKAGE_ROOT
from ..program import Program
from ..progress import log
from .archive import load_program, save_program
from .files import PathLike, opened, replacing
from .spool import blocks

FOLDER_VARIABLE = "TORCH2ENGINE_CACHE"
LIMIT_VARIABLE = "TORCH2ENGINE_CACHE_MIB"
_DEFAULT_MIB = 4096
_ENTRY = re.compile(r"[0-9a-f]{64}\.(t2e|timings|exporter|layer)")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.part")
_DRAFT_LIFETIME = 600  # Seconds without a write, after which the writer must have been killed.

Contest = Literal["exporter", "layer"]


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    used: float


@dataclass(frozen=True)
class Cache:
    """It touches only files that are named like its own. If the folder cannot be written, nothing is cached."""

    folder: Path
    limit: int

    @classmethod
    def of(cls, option: bool | PathLike) -> Cache | None:
        if option is False:
            return None
        default = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("torch2engine", appauthor=False)
        limit = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_MIB)
        if not limit.isdecimal():
            raise InputError(f"{LIMIT_VARIABLE} is {limit!r}, but must be a whole number of MiB.")
        return cls(Path(default if option is True else option).expanduser().absolute(), int(limit) << 20)

    def get(self, key: str) -> Program | None:
        path = self.folder / f"{key}.t2e"
        try:
            program = load_program(path, {})
        except Error as error:
            log.info("Nothing usable in the cache: %s", error)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return program

    def put(self, key: str, program: Program, graph: bool = True) -> None:
        plans = sum(part.engine.stored_plan.size for part in program.parts if part.engine)
        if plans + graph * sum(part.graph.weight_bytes for part in program.parts) > self.limit:
            return
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            save_program(program, self.folder / f"{key}.t2e", graph)
        except (OSError, InputError) as error:
            log.warning("The engine was not cached: %s", error)
        self.trim(self.limit)

    def winner(self, key: str, kind: Contest) -> str:
        """The winning exporter for the graph with this key, or the faster form of the layer. "" if none is known."""
        try:
            return (self.folder / f"{key}.{kind}").read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def put_winner(self, key: str, kind: Contest, winner: str) -> None:
        with contextlib.suppress(OSError, InputError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with replacing(self.folder / f"{key}.{kind}") as file:
                file.write(winner.encode())

    def timings(self, variant: TensorRTVariant, gpu: int | None) -> Path | None:
        """Where a TensorRT that times its kernels keeps the results, for all models."""
        if "timed kernels" in variant.lacks:
            return None
        with contextlib.suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        return self.folder / f"{digest([], environment(variant, gpu))}.timings"

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        return sorted(self._files(_ENTRY), key=lambda entry: -entry.used)

    def trim(self, limit: int) -> None:
        """Removes the least recently used entries beyond this many bytes, and what killed writers left."""
        doomed = [draft for draft in self._files(_DRAFT) if time.time() - draft.used > _DRAFT_LIFETIME]
        for entry in self.entries():
            limit -= entry.size or 1
            doomed += [entry] if limit < 0 else []
        for entry in doomed:
            with contextlib.suppress(OSError):  # Another process was quicker, or has it open.
                entry.path.unlink()

    def _files(self, pattern: re.Pattern[str]) -> Iterator[Entry]:
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                with contextlib.suppress(OSError):
                    if pattern.fullmatch(path.name):
                        status = path.stat()
                        yield Entry(path, status.st_size, status.st_mtime)


def digest(data: Iterable[bytes], facts: object) -> str:
    """A key. `facts` must be plain enough for JSON, and must tell where one piece of `data` ends."""
    total = hashlib.sha256(json.dumps(facts, default=str).encode())
    for piece in data:
        total.update(piece)
    return total.hexdigest()


@functools.cache
def _own_code() -> str:
    """An install from git changes its code but not its version."""
    files = sorted(PACKAGE_ROOT.rglob("*.py"))
    return digest((file.read_bytes() for file in files), __version__)


def environment(variant: TensorRTVariant | None, gpu: int | None, plugins: Iterable[str] = ()) -> list[object]:
    """All outside the model and its options that an engine depends on."""
    facts: list[object] = [_own_code(), os.environ.get("NVIDIA_TF32_OVERRIDE")]
    facts += [importlib.import_module(name).__version__ for name in ("numpy", "onnx", "onnx_ir", "onnxruntime")]
    facts += [variant.module, variant.load().__version__, variant.uses_native_layers] if variant else []
    facts += [] if gpu is None else [cuda.describe(gpu), cuda.driver_version()]
    for path in filter(os.path.isfile, plugins):  # The build reports those that are missing.
        with opened(path) as file:
            facts.append(digest(blocks(file), ""))
    return facts
