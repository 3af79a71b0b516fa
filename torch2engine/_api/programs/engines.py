"""The engines that are installed in a program's modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..._core.calls.call import Call
from ..._core.engine import Engine
from ..._core.program import Program
from ..._core.report.program_report import ProgramReport
from ..._core.storage.archive import save_program
from ..._core.storage.files import PathLike
from ..._core.storage.source_paths import without_folder_names
from ..._runtime.pytorch.interception import Site, intercept, underneath
from ..._runtime.pytorch.view import function_of
from ...errors import InputError
from ..dispatch.dispatcher import IN_PYTORCH, Dispatcher, is_being_traced
from .target import layers_of, weights_of, why_not_an_engine


def dispatcher_for(site: Site, module: nn.Module) -> Dispatcher:
    function = function_of(module, underneath(getattr(module, site.method)))
    return Dispatcher(function, str(site) if site.path else f"{type(module).__name__}.{site.method}")


def _answer(dispatcher: Dispatcher, module: nn.Module, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = IN_PYTORCH
    if not is_being_traced(module):
        call = Call(*args, **kwargs)
        reason = why_not_an_engine(module, call)
        result = dispatcher.in_pytorch(module, reason) if reason else dispatcher(module, call)
    return own_call(*args, **kwargs) if result is IN_PYTORCH else result


class Engines:
    """What `accelerate` has installed in a program. They stay there until `remove`, even if this is freed."""

    _report: ProgramReport

    def __init__(self, modules: Mapping[str, nn.Module], dispatchers: Mapping[Site, Dispatcher]) -> None:
        self._modules, self._dispatchers = modules, dict(dispatchers)
        self._removers: dict[Site, Callable[[], None]] = {}
        for site, dispatcher in dispatchers.items():
            module = modules[site.path]
            self._removers[site] = intercept(module, site.method, functools.partial(_answer, dispatcher, module))

    @property
    def engines(self) -> tuple[Engine, ...]:
        modules = (tracked.module for dispatcher in self._dispatchers.values() for tracked in dispatcher.tracked)
        return tuple(engine for module in modules for engine in module.engines)

    @property
    def report(self) -> ProgramReport:
        """Each part and its time, what stayed in PyTorch and why, and the calls that have missed an engine since."""
        missed = [
            {"submodule": str(site), "reason": reason, "calls": count}
            for site, dispatcher in self._dispatchers.items()
            for reason, count in dispatcher.missed.items()
        ]
        return replace(self._report, missed=missed)

    def remove(self) -> None:
        """Takes the engines out. The program then runs as it did before."""
        while self._removers:
            self._removers.popitem()[1]()

    def _drop(self, site: Site) -> None:
        self._removers.pop(site)()
        del self._dispatchers[site]

    def save(self, path: PathLike, *, graph: bool = True) -> None:
        """Writes all the engines to one file, for `torch2engine.load(path, model=target)`.

        With `graph=False` it is about half the size, but loads only where its plans do.
        """
        first, *others = self._programs()
        target = {"layers": layers_of(self._modules), "weights": weights_of(self._modules)}
        whole = replace(first, others=others, target={**target, "report": self._report.to_dict()})
        save_program(without_folder_names(whole), path, graph)

    def _programs(self) -> Sequence[Program]:
        programs = []
        for site, dispatcher in self._dispatchers.items():
            module = self._modules[site.path]
            for tracked in dispatcher.tracked:
                if not tracked.is_current(module) and (reason := tracked.catch_up(module, dispatcher.function, None)):
                    raise InputError(
                        f"The engine of {site} no longer fits the model, as {reason}. Accelerate it again."
                    )
                reading = tracked.reading
                reads = {"attributes": sorted(reading.reads), "checksums": reading.attributes.checksums(module, True)}
                programs.append(replace(tracked.module._program, site=site, reads=reads))
        return programs

    def __repr__(self) -> str:
        return f"Engines({', '.join(str(site) or 'forward' for site in self._dispatchers)})"
