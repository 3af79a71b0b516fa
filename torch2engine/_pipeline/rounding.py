"""Telling whether rounding explains a mismatch, and which layers cause most of it, without another build."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .._build.precision.choice import layers_before_selections
from .._build.precision.mixed import MixedPrecision
from .._core.arrays import Array
from .._core.comparison import compare_arrays
from .._core.graph.analysis import typed
from .._core.graph.graph import Graph, all_nodes
from .._core.graph.operators import COMPUTE_OPS
from .._core.graph.origin import Origin
from .._core.retry import Failure
from .._runtime.on_onnxruntime import OnnxRuntimeExecutor
from .._verify.reference import ReferenceFailedError
from .._verify.tolerances import tolerance_of
from .._verify.torch_reference import TorchReference
from .._verify.verifier import MismatchError, TestInput, Verifier
from ..errors import Error

_NEAR_MISS = 10  # Tolerances. A wrong graph is as a rule off by far more.
_MARGIN = 0.85  # Of the tolerance. The engine has other inputs to pass too.
_CLEAR_MISS = 1.5  # Tolerances. Below that, a simulation is too rough to save a build.
_GROUPS, _GROUPS_ON_A_GPU = 12, 48  # Each takes one run.
_LEAST_SHARE = 0.02  # Of the FLOPs. Reducing less gains less than its casts and guards cost.
_REASON = "verification failed without it"


class Rounding:
    """Simulates an engine's rounding: in PyTorch where there is a module, and else on ONNX Runtime.

    `exported` and `lineage` tell which of the model's layers each layer of the rewritten graph comes from.
    `layers` are those that `mixed` has reduced. Without `mixed`, all of them round as TF32 does.
    """

    def __init__(
        self,
        verifier: Verifier,
        exported: Graph,
        lineage: Mapping[str, Collection[str]],
        mixed: MixedPrecision | None,
        layers: Collection[str],
    ) -> None:
        self._verifier, self._exported, self._lineage, self._mixed = verifier, exported, lineage, mixed
        self._layers = [name for name in mixed.flops if name in layers] if mixed else None
        reference = verifier.reference
        self._torch = reference if isinstance(reference, TorchReference) and not (mixed and mixed.quantizes) else None

    def require_accuracy(self) -> None:
        """Raises `MismatchError` if rounding clearly fails the first two samples. That saves a build."""
        verifier, spec = self._verifier, self._exported.engine_spec
        if self._torch is None or self._mixed is None or self._torch.is_random or verifier.accept is not None:
            return
        tolerances = [verifier.tolerance or tolerance_of(self._mixed.dtype.numpy().name)] * len(spec.outputs)
        last = None
        for sample in itertools.islice(verifier.sample_inputs(spec), 2):
            outputs = self._simulate(sample, self._layers)
            if outputs is None or (last := self._mismatch(sample, outputs, tolerances, _CLEAR_MISS)) is None:
                return
        if last is not None:
            problem = f"rounding alone gives an error of {last.error:.2g}, as simulated in PyTorch. Nothing was built."
            mismatch = MismatchError(last.test_input, problem, tolerances)
            mismatch.error, mismatch.is_simulated = last.error, True
            raise mismatch

    def explains(self, mismatch: MismatchError, is_small: bool) -> Failure | None:
        """The kind of failure, if rounding is its likely cause. `is_small` says that a size near 1 is a suspect too."""
        if mismatch.__cause__ is not None:  # The engine refused the input, or did not run.
            return None
        outputs = None if mismatch.is_simulated else self._simulate(mismatch.test_input, self._layers)
        if outputs is None or self._mismatch(mismatch.test_input, outputs, mismatch.tolerances):
            return Failure.COMPUTE_ROUNDING
        mismatch.passes_simulation = True
        if mismatch.overflowed and self._mixed is not None:
            return Failure.ROUNDING
        selects = bool(layers_before_selections(typed(self._exported), that_steer=False))
        if mismatch.error <= _NEAR_MISS * mismatch.tolerance:
            is_theirs = selects or _error(mismatch.test_input, outputs) > mismatch.error / 4
            return Failure.COMPUTE_ROUNDING if is_theirs else Failure.ROUNDING
        return Failure.COMPUTE_ROUNDING if selects and not is_small else None

    def least_accurate(self, misses: Sequence[MismatchError]) -> dict[str, str] | None:
        """The fewest layers to keep in float32 for the last miss to pass, with the reason. None if it takes about all.

        All layers before a selection stay, because a part of them would pass these inputs only by chance. Of the
        others, those with the highest error per FLOP go first, as they gain the most accuracy for the least time.
        """
        assert self._mixed is not None and self._layers is not None
        mismatch = misses[-1]
        flops, test_input, total = self._mixed.flops, mismatch.test_input, max(sum(self._mixed.flops.values()), 1)
        is_fast = self._torch is not None and self._torch.runs_on_gpu
        selecting = layers_before_selections(typed(self._mixed.graph), that_steer=True)
        rest = [name for name in self._layers if name not in selecting]
        always = {name: "its rounding changes what the model selects" for name in self._layers if name in selecting}
        count = min(len(rest), _GROUPS_ON_A_GPU if is_fast and not always else _GROUPS)
        if not count or sum(flops[name] for name in rest) < _LEAST_SHARE * total:
            return None
        groups = [group.tolist() for group in np.array_split(rest, count)]

        def harm(group: list[str]) -> float:
            error = _error(test_input, self._simulate(test_input, group))
            return error * error / max(sum(flops[name] for name in group) / total, 0.001)

        # The engine's error is expected to shrink as the simulation's does, and by a clear step.
        simulated = _error(test_input, self._simulate(test_input, self._layers))
        shrinks = (_MARGIN * each.tolerance / each.error if 0 < each.error < math.inf else 0.5 for each in misses)
        goal = simulated * math.prod(min(shrink, 0.8) for shrink in shrinks) if simulated < math.inf else math.inf

        def passes(kept: int) -> bool:
            outputs = self._simulate(test_input, [name for group in groups[kept:] for name in group])
            if outputs is None or (not always and _error(test_input, outputs) > goal):
                return False
            return self._mismatch(test_input, outputs, mismatch.tolerances, _MARGIN) is None

        if always and passes(0):
            return always
        groups.sort(key=harm, reverse=True)
        kept = 1 + bisect.bisect_left(range(1, count), True, key=passes)
        return {**always, **{name: _REASON for group in groups[:kept] for name in group}} if kept < count else None

    def _simulate(self, test_input: TestInput, layers: Collection[str] | None) -> Sequence[Array] | None:
        """The outputs with these layers rounded, or all of them. None if the model then fails."""
        mixed, arrays = self._mixed, test_input.arrays
        try:
            if self._torch is not None:
                only = (
                    None
                    if layers is None or mixed is None or len(layers) == len(mixed.flops)
                    else self._origins(layers)
                )
                return self._torch.run_rounded(arrays, mixed.dtype.numpy().name if mixed else "tf32", only)
            if mixed is None:  # ONNX Runtime has no TF32.
                return test_input.expected
            graph = mixed.keeping({name: _REASON for name in mixed.flops if name not in (layers or ())}).graph
            return OnnxRuntimeExecutor(graph).run_arrays(arrays, replace(graph.engine_spec, conditions=(), checks=()))
        except (Error, ReferenceFailedError):
            return None

    def _origins(self, layers: Collection[str]) -> set[Origin]:
        sources = {source for name in layers for source in self._lineage.get(name, [name])}
        nodes = (node for node in all_nodes(self._exported.skeleton.graph) if node.op_type in COMPUTE_OPS)
        return {Origin.parse(node.doc_string) for node in nodes if sources.intersection(node.output)}

    def _mismatch(
        self, test_input: TestInput, outputs: Sequence[Array], tolerances: Sequence[float], factor: float = 1
    ) -> MismatchError | None:
        scaled = [factor * tolerance for tolerance in tolerances]
        try:
            self._verifier.compare(lambda _: outputs, test_input, self._exported.engine_spec, scaled)
        except MismatchError as mismatch:
            return mismatch
        return None


def _error(test_input: TestInput, outputs: Sequence[Array] | None) -> float:
    if outputs is None:
        return math.inf
    pairs = zip(test_input.expected, outputs, strict=True)
    return max(compare_arrays(want, got, math.inf).error for want, got in pairs)
