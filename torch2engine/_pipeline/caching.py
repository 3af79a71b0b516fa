"""Finding a conversion's engine in the cache, and putting it there."""

from __future__ import annotations

import importlib.metadata
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from .._build.rewrites.catalog import has_registered_rewrites
from .._core.graph.graph import Graph
from .._core.options import Options
from .._core.program import Program
from .._core.progress import Clock, log
from .._core.retry import AttemptFailed, Failure, Found, memoised
from .._core.storage.cache import Cache, digest, environment
from .._export.describe import Source
from .._runtime.pytorch.executors import executor_for, on_arrays, repeats_of
from ..errors import LoadError, VerificationError
from .results import Converted, Target


def graph_digest(raw: Graph, source: Source) -> str:
    """Covers all that a graph computes, and how its result is put together, but not its weights' values."""
    return digest([raw.skeleton.SerializeToString()], [raw.engine_spec.to_json(), source.signature.to_json()["result"]])


class EngineCache:
    """An engine is kept under the key of the graph that it was built from, as exported.

    Where that was not the first graph, the first one's key leads to the exporter that won.
    """

    def __init__(self, source: Source, target: Target, options: Options, clock: Clock) -> None:
        self._source, self._target, self._options, self._clock = source, target, options, clock
        self._cache = None if has_registered_rewrites() else Cache.of(options.cache)  # No key covers the user's code.
        self._keys: dict[str, str] = {}

    @memoised
    def recall(self, exporter: str, graph: Graph) -> Converted | None:
        """The cached engine, if there is one. Raises `AttemptFailed` where another exporter is known to win."""
        if self._cache is None:
            return None
        with self._clock("cache"):
            key = self._keys[exporter] = _key(graph, self._source, self._target, self._options)
            program, winner = self._cache.get(key), self._cache.winner(key, "exporter")
        if program is None and winner != exporter and winner in self._source.exporters:
            error = VerificationError(f"An earlier conversion of this model needed the {winner} exporter.")
            raise AttemptFailed.of(Failure.EXPORT, error, winner=winner)
        with self._clock("verify"):
            return None if program is None else _revived(program, self._source, self._target, self._options)

    def store(self, found: Found[Converted], converted: Converted) -> None:
        if self._cache is None:
            return
        winner, first = found.strategy.exporter, next(iter(self._keys))
        with self._clock("cache"):
            self._cache.put(self._keys[winner], Program([converted.part], converted.report))
            # A timeout, a crash, a lack of memory or a verify function's refusal need not come again.
            if (
                first != winner
                and not callable(self._options.verify)
                and not any(map(_is_transient, found.failures.values()))
            ):
                self._cache.put_winner(self._keys[first], "exporter", winner)


def _is_transient(failure: AttemptFailed) -> bool:
    return bool(re.search("did not finish|crashed|memory", failure.summary))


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
            if callable(options.verify) or not verifier.samples:
                verifier.verify(on_arrays(executor), part.graph, repeats_of(executor, target.gpu))
            else:
                verifier.recheck(on_arrays(executor), part.graph, target.gpu is not None)
    except (LoadError, VerificationError) as error:
        log.info("A cached engine is not used: %s", error)
        return None
    return Converted(part, executor, replace(program.report, from_cache=True))
