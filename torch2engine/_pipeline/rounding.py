"""Telling whether rounding explains a mismatch, and which layers cause most of it, without another build."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .._build.precision.choice import selects_by_computed_values
from .._build.precision.flops import compute_layers, layer_name
from .._build.precision.mixed import MixedPrecision
from .._core.arrays import Array
from .._core.comparison import compare_arrays
from .._core.graph.analysis import typed
from .._core.graph.graph import Graph
from .._core.graph.origin import Origin
from .._core.retry import Failure
from .._runtime.on_onnxruntime import OnnxRuntimeExecutor
from .._verify.reference import ReferenceFailedError
from .._verify.torch_reference import TorchReference
from .._verify.verifier import MismatchError, Verifier
from ..errors import Error

_NEAR_MISS = 10  # Tolerances. A wrong graph is as a rule off by far more.
_MARGIN = 0.7  # Of the tolerance. An engine rounds a little differently, and has other inputs to pass.
_GROUPS = 12
_REASON = "verification failed without it"


class Rounding:
    """Simulates an engine's rounding: in PyTorch where there is a module, and else on ONNX Runtime.

    `exported` and `lineage` tell which of the model's layers each layer of the rewritten graph comes from.
    """

    def __init__(
        self, verifier: Verifier, exported: Graph, lineage: Mapping[str, Collection[str]], mixed: MixedPrecision | None
    ) -> None:
        self._verifier, self._exported, self._lineage, self._mixed = verifier, exported, lineage, mixed

    def explains(self, mismatch: MismatchError, is_small: bool) -> Failure | None:
        """The kind of failure, if rounding is its likely cause. `is_small` says that a size near 1 is a suspect too."""
        if mismatch.__cause__ is not None:  # The engine refused the input, or did not run.
            return None
        if not self._passes(mismatch, self._simulate(mismatch, None), 1):
            return Failure.COMPUTE_ROUNDING
        is_near = mismatch.error <= _NEAR_MISS * mismatch.tolerance or (mismatch.overflowed and self._mixed is not None)
        return (
            Failure.ROUNDING
            if is_near or (not is_small and selects_by_computed_values(typed(self._exported)))
            else None
        )

    def least_accurate(self, mismatch: MismatchError) -> dict[str, str] | None:
        """The fewest layers to keep in float32 for the failed input to pass, with the reason. None if it takes all.

        Layers with the highest error per FLOP go first, because they gain the most accuracy for the least time.
        """
        assert self._mixed is not None
        flops = self._mixed.flops
        names, total = list(flops), max(sum(flops.values()), 1)
        groups = [group.tolist() for group in np.array_split(names, max(1, min(len(names), _GROUPS)))]

        def harm(group: list[str]) -> float:
            error = _error(mismatch, self._simulate(mismatch, group))
            return error * error / max(sum(flops[name] for name in group) / total, 0.01)

        groups.sort(key=harm, reverse=True)
        goal = _error(mismatch, self._simulate(mismatch, None)) / 2  # Less would be no clear gain on what failed.
        for count in (count for count in (1, 2, 3, 4, 6, 8, 10) if count < len(groups)):
            outputs = self._simulate(mismatch, [name for group in groups[count:] for name in group])
            if _error(mismatch, outputs) <= goal and self._passes(mismatch, outputs, _MARGIN):
                return dict.fromkeys((name for group in groups[:count] for name in group), _REASON)
        return None

    def _simulate(self, mismatch: MismatchError, layers: Collection[str] | None) -> Sequence[Array] | None:
        """The outputs with these layers rounded, or all of them. None if the model then fails."""
        reference, mixed, arrays = self._verifier.reference, self._mixed, mismatch.test_input.arrays
        try:
            if isinstance(reference, TorchReference) and not (mixed and mixed.quantizes):
                dtype = mixed.dtype.numpy().name if mixed else "tf32"
                return reference.run_rounded(arrays, dtype, None if layers is None else self._origins(layers))
            if mixed is None:  # ONNX Runtime has no TF32.
                return mismatch.test_input.expected
            kept = {name: _REASON for name in mixed.flops if layers is not None and name not in layers}
            return OnnxRuntimeExecutor(mixed.keeping(kept).graph).run_arrays(
                arrays, replace(mixed.graph.engine_spec, conditions=(), checks=())
            )
        except (Error, ReferenceFailedError):
            return None

    def _origins(self, layers: Collection[str]) -> set[Origin]:
        sources = {source for name in layers for source in self._lineage.get(name, [name])}
        nodes = compute_layers(self._exported.edit())
        return {Origin.parse(node.doc_string) for node in nodes if layer_name(node) in sources}

    def _passes(self, mismatch: MismatchError, outputs: Sequence[Array] | None, share: float) -> bool:
        if outputs is None:
            return False
        try:
            spec, tolerance = self._exported.engine_spec, share * mismatch.tolerance
            self._verifier.compare(lambda _: outputs, mismatch.test_input, spec, tolerance)
        except MismatchError:
            return False
        return True


def _error(mismatch: MismatchError, outputs: Sequence[Array] | None) -> float:
    if outputs is None:
        return math.inf
    pairs = zip(mismatch.test_input.expected, outputs, strict=True)
    return max(compare_arrays(want, got, math.inf).error for want, got in pairs)
