"""The engines that are installed in a program's modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import nn

from ..._core.engine import Engine
from ..._core.program import Program
from ..._core.report.program_report import ProgramReport
from ..._core.report.snapshot import ProgramSnapshot, Snapshot
from ..._core.storage.archive import save_program
from ..._core.storage.files import PathLike
from ..._core.storage.source_paths import without_folder_names
from ..._pipeline.failures import classes_of
from ..._runtime.pytorch.interception import Site
from ...errors import InputError
from ...runtime import EngineModule
from .part import Part
from .target import layers_of, weights_of


class Engines:
    """The engines that `accelerate` or `load` has installed in a program.

    Keep calling the program itself. The engines stay in it until `remove`, even if this object is freed.
    """

    _report: ProgramReport

    def __init__(self, modules: Mapping[str, nn.Module], parts: Mapping[Site, Part]) -> None:
        self._modules, self._parts = modules, dict(parts)
        self._removers = {site: part.install() for site, part in parts.items()}

    @property
    def _converted(self) -> list[EngineModule]:
        return [module for part in self._parts.values() for module in part.modules]

    @property
    def engines(self) -> tuple[Engine, ...]:
        """The TensorRT engines of all the parts."""
        return tuple(engine for module in self._converted for engine in module.engines)

    @property
    def report(self) -> ProgramReport:
        """Each part and its time, what stayed in PyTorch and why, and the calls that have missed an engine since."""
        missed = [
            {"submodule": str(site), "reason": reason, "calls": count}
            for site, part in self._parts.items()
            for dispatcher in part.dispatchers
            for reason, count in dispatcher.missed.items()
        ]
        snapshots = {
            str(site): [Snapshot.of(module._program, module.backend) for module in part.modules]
            for site, part in self._parts.items()
        }
        return replace(self._report, missed=missed)._with(ProgramSnapshot(classes_of(self._modules), snapshots))

    def remove(self) -> None:
        """Takes the engines out. The program then runs as it did before."""
        while self._removers:
            for remove in self._removers.popitem()[1]:
                remove()

    def _drop(self, site: Site) -> None:
        for remove in self._removers.pop(site):
            remove()
        del self._parts[site]

    def save(self, path: PathLike, *, graph: bool = True) -> None:
        """Writes all the engines to one file, for `torch2engine.load(path, model=target)`.

        With `graph=False` it is about half the size, but loads only where its plans do.
        """
        first, *others = self._programs()
        target = {"layers": layers_of(self._modules), "weights": weights_of(self._modules)}
        whole = replace(first, others=others, target={**target, "report": self._report.to_dict()})
        save_program(without_folder_names(whole), path, graph)

    def _programs(self) -> Iterator[Program]:
        for site, part in self._parts.items():
            for role, (module, dispatcher) in part.roles.items():
                for tracked in dispatcher.tracked:
                    reason = "" if tracked.is_current(module) else tracked.catch_up(module, dispatcher.function, None)
                    if reason:
                        raise InputError(f"The engine of {site} no longer fits, as {reason}. Accelerate it again.")
                    reading = tracked.reading
                    checksums = reading.attributes.checksums(module, lenient=True)
                    reads = {"role": role, "attributes": sorted(reading.reads), "checksums": checksums}
                    yield replace(tracked.module._program, site=site, reads={**reads, **part.description})

    def __repr__(self) -> str:
        return f"Engines({', '.join(str(site) or 'forward' for site in self._parts)})"
