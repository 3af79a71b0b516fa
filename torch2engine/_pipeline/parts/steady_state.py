"""Calls from late in a stream, where its position no longer decides any size.

A streaming model often cuts its context to `min(position, longest)`. An engine for every position takes that number on
the host, so it cannot replay a CUDA graph. One for the steady state has fixed sizes, and a guard on the position.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..._core.arrays import Array
from ..._core.calls.call import Call
from ..._runtime.pytorch.calls import input_tensors
from ..._runtime.pytorch.memory import to_numpy
from ..._runtime.pytorch.model_state import preserve_state
from ..._verify.model_runner import ModelRunner
from ..._verify.reference import ReferenceFailedError
from ...errors import Error
from ..kinds import Kind

_LATER = 1024  # Added to the positions.


class _Shapes(TorchDispatchMode):
    """Notes the shape of each operator's result, and stops a run that has too many."""

    def __init__(self, most: float) -> None:
        super().__init__()
        self.seen: list[torch.Size | None] = []
        self._most = most

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if len(self.seen) > self._most:
            self._most = math.inf  # The run must still be able to clean up.
            raise ReferenceFailedError("The work grows with the position.")
        result = func(*args, **(kwargs or {}))
        self.seen.append(getattr(result, "shape", None))
        return result


def steady_calls(model: nn.Module, kind: Kind) -> list[Call]:
    """Two of the calls at later positions, if the sizes inside the model agree there, and differ at the start."""
    if len(kind) < 3 or kind.varying:
        return []
    signature = replace(kind.signature, changes=tuple(kind.signature.arguments))
    tensors = [input_tensors(signature, call.args, call.kwargs) for call in kind.calls([0, 1, -1])]
    if any(len({each.shape for each in column}) > 1 for column in zip(*tensors, strict=True)):
        return []
    runner = ModelRunner(model, signature, [tensor.device for tensor in tensors[0]])

    def shapes(arrays: Sequence[Array], most: float = math.inf) -> list[torch.Size | None]:
        runner.call(arrays, watch := _Shapes(most))
        return watch.seen

    try:
        first, second, last = (list(map(to_numpy, each)) for each in tensors)
        pairs = zip(first, second, strict=True)
        counts = [a.dtype in (np.int32, np.int64) and a.size and (a < b).all() for a, b in pairs]
        later = [
            [np.asarray(a + _LATER, a.dtype) if is_count else a for a, is_count in zip(arrays, counts, strict=True)]
            for arrays in (second, last)
        ]
        if not any(counts):
            return []
        with preserve_state(model):
            early = shapes(first)
            is_steady = early != shapes(later[0], 2 * len(early)) == shapes(later[1], 2 * len(early))
    except (ReferenceFailedError, Error, TypeError):  # The last is for a type that NumPy lacks.
        return []
    return [signature.call(runner.tensors(arrays)) for arrays in later] if is_steady else []
