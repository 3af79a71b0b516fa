"""A model, or one of its submodules, as one verified engine: from the cache, or built and perhaps tuned."""

from __future__ import annotations

import importlib.metadata
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from .._build.optimizations.catalog import OPTIMIZATIONS, optimizations_for
from .._build.rewrites.catalog import has_registered_rewrites
from .._core.clock import Clock, log
from .._core.graph.element_types import precision_of
from .._core.graph.graph import Graph
from .._core.options import Options
from .._core.program import Program
from .._core.retry import AttemptFailed
from .._core.storage.cache import Cache, digest, environment
from .._export.describe import Source
from .._runtime.pytorch.memory import from_numpy
from ..errors import LoadError, VerificationError
from ..export import Candidate, first_that_works
from ..runtime import executor_for, on_arrays, torch_device
from .attempt import Attempt, Converted, Target
from .tuning import milliseconds

_WORTH_A_CHANGE = 0.99


def convert_whole(source: Source, target: Target, options: Options, clock: Clock) -> Converted:
    cache = None if has_registered_rewrites() else Cache.of(options.cache)  # No key can cover the user's own code.
    keys: dict[str, str] = {}
    exported = ""

    def recall(exporter: str, raw: Graph) -> Converted | None:
        nonlocal exported
        exported = graph_digest(raw, source)
        if cache is None:
            return None
        with clock("cache"):
            keys[exporter] = _key(raw, source, target, options)
            program = cache.get(keys[exporter])
        with clock("verify"):
            return None if program is None else _revived(program, source, target, options)

    def finish(candidate: Candidate) -> Converted:
        attempt = _first_attempt(source, candidate, target, options, clock)
        converted = attempt.run()
        if options.tune and target.gpu is not None:
            converted = _tuned(attempt, converted)
        if cache is not None:
            with clock("cache"):
                cache.put(keys[candidate.exporter], Program([converted.part], converted.report))
        return converted

    converted = first_that_works(source, options, clock, finish, recall)
    return replace(converted, exported=exported)


def graph_digest(raw: Graph, source: Source) -> str:
    """Covers all that a graph computes, and how its result is put together, but not its weights' values."""
    return digest([raw.skeleton.SerializeToString()], [raw.engine_spec.to_json(), source.signature.to_json()["result"]])


def _first_attempt(source: Source, candidate: Candidate, target: Target, options: Options, clock: Clock) -> Attempt:
    graph, variant = candidate.graph, target.variant
    optimizations = optimizations_for(variant, options.precision or precision_of(graph))
    pins = variant is not None and (options.tune or "timed kernels" in variant.lacks)  # Timing makes each one dear.
    attempt = Attempt(source, candidate, target, options, clock, optimizations, pins, options.precision != "fp32")
    in_tf32 = target.gpu is not None and options.precision is None and precision_of(graph) == "float32"
    if in_tf32 and "NonMaxSuppression" in graph.operators:
        return replace(attempt, tf32=False).noting("TF32 is off, as its rounding changes what NMS keeps.")
    return attempt


def _tuned(attempt: Attempt, best: Converted) -> Converted:
    """Switches each speed-up that matches on or off in turn, and keeps the engine that is fastest on the example."""
    device = torch_device(attempt.target.gpu)
    tensors = [from_numpy(array).to(device) for array in attempt.source.verifier.calls[0]]
    matching = replace(attempt, optimizations=OPTIMIZATIONS).rewritten().rewrites
    notes = []
    for speedup in (speedup for speedup in OPTIMIZATIONS if speedup.name in matching):
        is_on = speedup in attempt.optimizations
        others = [each for each in OPTIMIZATIONS if (each in attempt.optimizations) != (each is speedup)]
        try:
            rival = replace(attempt, optimizations=others).run()
        except AttemptFailed as failure:
            notes.append(f"Tuning: {speedup.name} could not be switched. {failure}")
            continue
        with attempt.clock("tune"):
            before, after = (milliseconds(lambda c=each: c.executor(tensors), device, 5) for each in (best, rival))  # type: ignore[misc]
        on, off = (before, after) if is_on else (after, before)
        notes.append(f"Tuning: {on:.3f} ms with {speedup.name}, {off:.3f} ms without.")
        if after < _WORTH_A_CHANGE * before:
            attempt, best = replace(attempt, optimizations=others), rival
    notes = notes or ["Tuning: no speed-up matches this graph, so there was nothing to compare."]
    return replace(best, report=replace(best.report, notes=[*best.report.notes, *notes]))


def _key(raw: Graph, source: Source, target: Target, options: Options) -> str:
    calls = source.verifier.calls
    facts = [
        environment(target.variant, target.gpu, options.plugin_paths),
        [torch.__version__, importlib.metadata.version("onnxsim")],
        options.that_shape_the_engine(),
        [graph_digest(raw, source), list(raw.weights), source.open_minimum],
        [source.verifier.samples, [[array.shape for array in call] for call in calls]],
    ]
    samples: Iterator[bytes] = (array.tobytes() for call in calls for array in call)
    return digest(itertools.chain(*(weight.data for weight in raw.weights.values()), samples), facts)


def _revived(program: Program, source: Source, target: Target, options: Options) -> Converted | None:
    """A cached engine passed the probes when it was built. The samples are compared again."""
    part, verifier = replace(program.parts[0], signature=source.signature), source.verifier
    try:
        executor = executor_for(part, target.gpu, options.cuda_graphs, options.plugin_paths)
        if options.verify:
            check = verifier.verify if callable(options.verify) or not verifier.samples else verifier.recheck
            check(on_arrays(executor), part.graph, target.gpu is not None)
    except (LoadError, VerificationError) as error:
        log.info("A cached engine is not used: %s", error)
        return None
    return Converted(part, executor, replace(program.report, from_cache=True))
