"""Timing a converted module beside its original, and sending its calls to PyTorch if that is clearly faster."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._core.calls import structure
from .._core.options import Options
from .._core.progress import log
from .._export.describe import Source
from .._runtime.profile import LayerTime
from .._runtime.pytorch.hybrid import HybridModule, private_copy
from .._runtime.pytorch.memory import from_numpy, is_tensor
from .._runtime.pytorch.timing import is_too_slow, milliseconds
from .._verify.watching import IndexGuard
from ..errors import Error, brief
from ..runtime import EngineModule

_NOTICEABLE_MS = 0.05
_CONFIRMATIONS = 3


def measure(module: EngineModule, source: Source, options: Options) -> str:
    """Adds the times to the module's report. Gives a sentence if its engines are noticeably slower than PyTorch."""
    if not (times := time_both(module, source)):
        return ""
    ours, theirs = times["converted"], times["PyTorch"]
    report = replace(module._program.report, milliseconds=times, speedup=theirs / ours)
    module._program = replace(module._program, report=report)
    if ours < max(1.1 * theirs, theirs + _NOTICEABLE_MS):
        return ""
    layers: Sequence[LayerTime] = module._layer_times(source.torch_reference.own.tensors(source.verifier.calls[0]))
    slowest = "; ".join(map(str, sorted(layers, key=lambda layer: -layer.milliseconds)[:3]))
    if options.fallback == "torch" and is_too_slow(ours, theirs, module.device):
        module._original = _faster_original(module, source)
    outcome = " So its calls run in PyTorch, unless you pass fallback='error'." * (module._original is not None)
    return (
        f"The converted model is slower than PyTorch on the example: {ours:.3g} ms against {theirs:.3g} ms.{outcome} "
        f"Its slowest layers: {slowest}. profile() lists them all."
    )


def _faster_original(module: EngineModule, source: Source) -> HybridModule | None:
    """A copy of the model, if it can stand in for the engines and wins each of several more rounds against them."""
    device, reference = module.device, source.torch_reference
    tensors = [from_numpy(array).to(device) for array in source.verifier.calls[0]]
    try:
        original = HybridModule(private_copy(reference.model, device), module._program, (), device)
        runs = [functools.partial(each, tensors) for each in (module._run, original)]
        with _at_full_speed(reference.is_random, device):
            outputs = structure.flatten(source.signature.result, original(tensors), is_tensor)
            rounds = ([milliseconds(run, device, 1) for run in runs] for _ in range(_CONFIRMATIONS))
            is_alike = all(each.device == device for each in outputs if is_tensor(each))
            return original if is_alike and all(is_too_slow(ours, theirs, device) for ours, theirs in rounds) else None
    except (RuntimeError, TypeError, Error) as error:
        log.info("The original cannot stand in for the engine: %s", brief(error))
        return None


def time_both(module: EngineModule, source: Source) -> dict[str, float]:
    """Milliseconds on the example, both on the module's GPU. Empty if the original does not run there."""
    if source.model is None:
        return {}
    reference, device = source.torch_reference, module.device
    runner = reference.gpu_copy or reference.own
    tensors = runner.tensors(source.verifier.calls[0])
    try:
        is_there = runner.device.type == "cuda"
        model = runner.model if is_there else private_copy(runner.model, device)
        tensors = tensors if is_there else [tensor.to(device) for tensor in tensors]
        call = source.signature.call(tensors)

        def timed(function: Callable[..., object]) -> Callable[[], object]:
            signature = source.signature
            return lambda: signature.run(function, signature.call(tensors) if signature.changes else call)

        with _at_full_speed(reference.is_random, device):
            if not is_there:  # An operator for the CPU, such as an int8 layer's, can crash on the GPU's memory.
                with IndexGuard(known_only=True):
                    timed(model)()
            theirs = milliseconds(timed(model), runner.device if is_there else device)
    except (RuntimeError, TypeError, LookupError, Error) as error:
        log.info("The original was not timed: %s", brief(error))
        return {}
    finally:
        reference.own.restore()
    with _at_full_speed(reference.is_random, device):
        return {"PyTorch": theirs, "converted": milliseconds(timed(module), device)}


@contextmanager
def _at_full_speed(is_random: bool, device: torch.device) -> Iterator[None]:
    """Private generators slow every operator, so a random model is timed on torch's own, which are then set back."""
    with _disable_current_modes(), torch.random.fork_rng([device], enabled=is_random):
        yield
