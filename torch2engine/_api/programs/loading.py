"""Putting the engines of a saved file back into a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..._core.calls.call import Call
from ..._core.calls.probes import synthetic_call
from ..._core.calls.spec import corner
from ..._core.program import Program
from ..._core.report.program_report import ProgramReport
from ..._core.storage.files import PathLike
from ..._pipeline.loading import with_imported_classes
from ..._runtime.pytorch.interception import Site
from ..._runtime.pytorch.memory import from_numpy
from ..._runtime.pytorch.snapshot import Attribute
from ..._runtime.pytorch.tracking.attributes import first_difference
from ..._verify.model_runner import home_of
from ...errors import ExportError, LoadError, brief
from ...runtime import EngineModule
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.tracked_engine import Reading, TrackedEngine
from ..loops.part import Loop, split_of
from ..loops.step import Form
from .engines import Engines
from .part import Part
from .target import layers_of, modules_of, weights_of


def install(
    path: PathLike, whole: Program, target: Any, known: Mapping[str, Any], start: Callable[[Program], EngineModule]
) -> Engines:
    """Nothing is installed until every engine has loaded."""
    if target is None:
        raise LoadError(f"{path} holds the engines of a program. Pass load(path, model=target), as for accelerate.")
    assert whole.target is not None
    modules = modules_of(target)
    for what, saved, found in (("layer", "layers", layers_of), ("tensor", "weights", weights_of)):
        _require_same(path, what, whole.target[saved], found(modules))
    parts: dict[Site, Part] = {}
    readings = []
    for program in whole.kinds:
        assert program.site is not None and program.reads is not None
        reads, saved_checksums = program.reads, program.reads["checksums"]
        site, program = Site(*program.site), with_imported_classes(program, known)
        module = modules[site.path]
        if not callable(getattr(module, site.method, None)):
            raise LoadError(f"model= is not the program that {path} was saved from: it has no method {site}.")
        try:
            parts[site] = parts.get(site) or _part(site, module, reads)
            module, dispatcher = parts[site].roles[reads["role"]]
        except (AttributeError, KeyError, TypeError, ExportError) as error:
            raise LoadError(f"{path} describes {site} in a way that does not fit model= ({brief(error)}).") from error
        reading = _reading(module, dispatcher, program)
        checksums = reading.attributes.checksums(module, lenient=True)
        if name := first_difference(saved_checksums, {key: checksums.get(key) for key in saved_checksums}):
            owner = f" of {site.path!r}" * bool(site.path)
            raise LoadError(f"model= is not the program that {path} was saved from: {name!r}{owner} has another value.")
        readings.append((dispatcher, program, reading))
    for dispatcher, program, reading in readings:
        dispatcher.tracked.append(TrackedEngine(start(program), reading, (), None))
    engines = Engines(modules, parts)
    engines._report = ProgramReport.from_dict(whole.target["report"])
    return engines


def _part(site: Site, module: nn.Module, reads: Mapping[str, Any]) -> Part:
    if "loop" in reads:
        return Loop(site, module, split_of(site, module), Form(**reads["loop"]))
    if "generation" not in reads:
        return Part(site, module)
    from ..generation.dispatch import Generation
    from ..generation.layout import Layout

    return Generation(site, module, Layout(**reads["generation"]))


def _require_same(path: PathLike, what: str, saved: Mapping[str, str], found: Mapping[str, str]) -> None:
    if (name := first_difference(saved, found)) is not None:
        raise LoadError(
            f"model= is not the program that {path} was saved from: its {what} {name!r} is "
            f"{found.get(name, 'missing'):.200}, and the file's is {saved.get(name, 'missing'):.200}. It is unchanged."
        )


def _reading(module: nn.Module, dispatcher: Dispatcher, program: Program) -> Reading:
    """One synthetic call shows on which devices the model leaves its results. If it fails, the first real one will."""
    assert program.reads is not None
    reads = [Attribute(*each) for each in program.reads["attributes"]]
    engine_spec, signature, home = program.engine_spec, program.signature, home_of(module) or torch.device("cpu")
    test_case = program.parts[0].test_case
    try:
        arrays = [each.read() for each in test_case.inputs] if test_case else None
        arrays = arrays or list(synthetic_call(engine_spec, corner(engine_spec.profiles[0], 1)))
        calls: list[Call] = [signature.call([from_numpy(array).to(home) for array in arrays])]
        return Reading(module, dispatcher.function, calls, reads, skips_written=True)
    except Exception:
        return Reading(module, dispatcher.function, (), reads)
