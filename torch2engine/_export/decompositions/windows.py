"""Windows and frequency scales whose length is a traced size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .form import Decomposition, replaces, size_tensor

_SHAPES: dict[str, Callable[[Tensor], Tensor]] = {
    "bartlett": lambda turn: 1 - (turn / math.pi - 1).abs(),
    "blackman": lambda turn: 0.42 - 0.5 * turn.cos() + 0.08 * (2 * turn).cos(),
    "hamming": lambda turn: 0.54 - 0.46 * turn.cos(),
    "hann": lambda turn: 0.5 - 0.5 * turn.cos(),
}


def _window(name: str) -> Decomposition:
    def window(window_length: Any, periodic: bool = True, *, dtype: Any = None, device: Any = None) -> Any:
        if not isinstance(window_length, (Tensor, torch.SymInt)):
            return NotImplemented
        turn = torch.arange(window_length, device=device) * (
            2 * math.pi / (size_tensor(window_length) - int(not periodic))
        )  # type: ignore[call-overload]
        return (
            _SHAPES[name](turn).masked_fill(size_tensor(window_length).to(turn.device) == 1, 1).to(dtype or turn.dtype)
        )

    return replaces(getattr(torch, f"{name}_window"))(window)


WINDOWS = [_window(name) for name in _SHAPES]


@replaces(torch.fft.fftfreq)
def fftfreq(n: Any, d: float = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    bins = torch.arange(n, device=device)
    return (torch.where(2 * bins < n, bins, bins - n) / (n * d)).to(dtype or torch.get_default_dtype())


@replaces(torch.fft.rfftfreq)
def rfftfreq(n: Any, d: float = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    return (torch.arange(n // 2 + 1, device=device) / (n * d)).to(dtype or torch.get_default_dtype())


@replaces(torch.logspace)
def logspace(start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, device: Any = None) -> Any:
    if not isinstance(steps, (Tensor, torch.SymInt)):
        return NotImplemented
    share = torch.arange(steps, device=device) / (size_tensor(steps) - 1).clamp(min=1)  # type: ignore[call-overload]
    return (base ** (start + (end - start) * share)).to(dtype or share.dtype)
