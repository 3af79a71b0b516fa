"""Timing calls on a GPU, and a converted module beside its original."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from .._core.clock import log
from .._export.describe import Source
from .._runtime.profile import LayerTime
from .._runtime.pytorch.hybrid import private_copy
from .._verify.torch_reference import TorchReference
from ..errors import Error, brief
from ..runtime import EngineModule

_WARM_UP = 2
_MOST_CALLS = 20
_ROUND_SECONDS = 0.03
_NOTICEABLE_MS = 0.05


def milliseconds(call: Callable[[], object], device: torch.device, rounds: int = 3) -> float:
    """For one of several calls in a row: the median over some short rounds."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.current_stream(device).synchronize()
        return (time.perf_counter() - start) / count

    seconds(_WARM_UP)
    count = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / seconds(1))))
    return 1000 * statistics.median(seconds(count) for _ in range(rounds))


def time_both(module: EngineModule, source: Source) -> dict[str, float]:
    """Milliseconds on the example, both on the module's GPU. Empty if the original does not run there."""
    reference, device = source.verifier.reference, module.device
    if not isinstance(reference, TorchReference):
        return {}
    tensors = reference.tensors(source.verifier.calls[0])
    try:
        model = reference.model if reference.on_gpu else private_copy(reference.model, device)
        call = source.signature.call(tensors if reference.on_gpu else [tensor.to(device) for tensor in tensors])
        theirs = milliseconds(
            lambda: model(*call.args, **call.kwargs), reference.device if reference.on_gpu else device
        )
    except (RuntimeError, TypeError, Error) as error:
        log.info("The original was not timed: %s", brief(error))
        return {}
    finally:
        reference.restore()
    return {"PyTorch": theirs, "converted": milliseconds(lambda: module(*call.args, **call.kwargs), device)}


def slowdown(module: EngineModule, source: Source) -> str:
    """A sentence, if the module is noticeably slower than its original."""
    times = module.report.milliseconds
    if not times or times["converted"] < max(1.1 * times["PyTorch"], times["PyTorch"] + _NOTICEABLE_MS):
        return ""
    assert isinstance(source.verifier.reference, TorchReference)
    layers: Sequence[LayerTime] = module._layer_times(source.verifier.reference.tensors(source.verifier.calls[0]))
    slowest = "; ".join(map(str, sorted(layers, key=lambda layer: -layer.milliseconds)[:3]))
    return (
        f"The converted model is slower than PyTorch on the example: {times['converted']:.3g} ms against "
        f"{times['PyTorch']:.3g} ms. Its slowest layers: {slowest}. profile() lists them all."
    )
