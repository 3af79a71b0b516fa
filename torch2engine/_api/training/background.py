"""Converting a private copy of a model in a child process, while the model itself goes on training.

A thread would not do: the exporters change settings of the whole process, and capturing a CUDA graph makes
`torch.cuda.synchronize()` fail in every other thread.
"""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from ..._build.rewrites.catalog import has_registered_rewrites
from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._core.calls.spec import EngineSpec
from ..._core.child import ChildDiedError, Message, Send, run_in_child
from ..._core.options import Options
from ..._core.progress import log
from ..._export.decomposing import has_registered_decompositions
from ..._pipeline.convert import convert_now
from ..._runtime.pytorch.memory import is_tensor
from ..._runtime.pytorch.tracking.attributes import AttributeSnapshot, first_difference
from ..._runtime.pytorch.view import Function
from ...errors import BuildError, ConversionWarning, Error, ExportError, LoadError, VerificationError, brief
from ...runtime import EngineModule
from ..dispatch.tracked_engine import Reading
from ..load import load_module
from .capacity import with_spare_capacity

_NO_LIMIT = 7 * 24 * 3600.0  # Each export and build in the child has its own.


class NotPortableError(Exception):
    """The model cannot be reproduced in another process."""


@dataclass(frozen=True)
class Order:
    """What to convert for. The profile gets spare capacity unless it is `exact`, and covers the `earlier` one."""

    calls: Sequence[Call]
    options: Options
    earlier: EngineSpec | None = None
    exact: bool = False

    def carry_out(self, view: nn.Module) -> tuple[EngineModule, Options]:
        """The module, and the options that it was made with."""
        if self.options.profiles is None and not self.exact:
            spacious = with_spare_capacity(view, self.calls, self.options, self.earlier)
            try:
                return convert_now(view, None, self.calls, spacious), spacious
            except (ExportError, BuildError, VerificationError) as error:
                if not spacious.profiles:
                    raise
                log.info("Converting for just the sizes seen: %s", error)
        return convert_now(view, None, self.calls, self.options), self.options


class Background:
    """The child ends when this object is freed, or the process exits."""

    def __init__(self, view: nn.Module, function: Function, order: Order, reading: Reading) -> None:
        if has_registered_rewrites() or has_registered_decompositions():
            raise NotPortableError("registered rewrites and decompositions stay in this process")
        self._order, self._outcome = order, dict[str, Any]()
        self._folder = Path(tempfile.mkdtemp(prefix="torch2engine-"))
        stop = threading.Event()
        self._close = weakref.finalize(self, _close, stop, self._folder, os.getpid())
        quiet = replace(order, options=replace(order.options, progress=False))
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        try:
            job = (view, function, quiet, reading.reads, reading.checksums, gpu)
            torch.save(job, self._folder / "job.pt", pickle_module=cloudpickle, pickle_protocol=4)
        except Exception as error:
            self._close()
            raise NotPortableError(f"it cannot be pickled ({brief(error)})") from error
        self._thread = threading.Thread(target=_wait, args=(self._folder, stop, self._outcome), daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def result(self, view: nn.Module) -> tuple[EngineModule, Options]:
        """Waits for the child, and loads what it has made."""
        while not self.is_done:
            self._thread.join(0.1)
        try:
            if "failure" in self._outcome:
                raise ExportError(self._outcome["failure"])
            if "exported" not in self._outcome:
                raise NotPortableError(self._outcome.get("problem", "the child gave no result"))
            return self._loaded(view)
        finally:
            self._close()

    def _loaded(self, view: nn.Module) -> tuple[EngineModule, Options]:
        order = self._order
        options = replace(order.options, **pickle.loads((self._folder / "shapes.pickle").read_bytes()))
        trees = [tree for call in order.calls for tree in structure.describe(vars(call), "", is_tensor).walk()]
        known = {tree.class_name or repr(tree.value): tree.cls or tree.value for tree in trees}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConversionWarning)
                module = load_module(self._folder / "model.t2e", view, options, known)
        except LoadError as error:
            raise NotPortableError(brief(error)) from error
        on_cpu, exported = tuple(self._outcome["on_cpu"]), self._outcome["exported"]
        checks = {"verify": options.verify, "tolerance": options.tolerance}
        module._basis = replace(module._basis, **checks, on_cpu=on_cpu, exported=exported)  # type: ignore[arg-type]
        return module, options


def _close(stop: threading.Event, folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked data loader worker must leave it alone.
        stop.set()
        shutil.rmtree(folder, ignore_errors=True)


def _wait(folder: Path, stop: threading.Event, outcome: dict[str, Any]) -> None:
    try:
        outcome.update(run_in_child(__name__, {"folder": str(folder)}, _NO_LIMIT, stop=stop))
    except (ChildDiedError, OSError) as error:
        outcome["problem"] = f"the child process {error}"


def work(job: Message, send: Send) -> Message:
    """The child's side. It refuses a copy that has come out different, as where a global was changed after import."""
    folder = Path(job["folder"])
    tempfile.tempdir = str(folder)
    view, function, order, reads, checksums, gpu = torch.load(folder / "job.pt", weights_only=False)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    if name := first_difference(checksums, AttributeSnapshot(view, reads, function).checksums(view)):
        return {"problem": f"{name!r} is not the same in another process"}
    try:
        module, options = order.carry_out(view)
        module.save(folder / "model.t2e")
    except Error as error:
        return {"failure": str(error)}
    shapes = {name: getattr(options, name) for name in ("dynamic_axes", "profiles", "_tries_size_one")}
    (folder / "shapes.pickle").write_bytes(pickle.dumps(shapes))
    return {"exported": module._basis.exported, "on_cpu": list(module._basis.on_cpu)}
