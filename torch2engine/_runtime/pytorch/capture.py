"""Keeping engines out of the user's own CUDA graph capture, which any wait for the GPU would break."""

from __future__ import annotations

import torch

from ...errors import InputError


def is_capturing() -> bool:
    """Whether this thread is inside `torch.cuda.graph`. It does not start CUDA."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


def refuse_capture() -> None:
    if is_capturing():
        raise InputError(
            "An EngineModule keeps its own CUDA graphs, and cannot be called while one is captured. "
            "Call it outside torch.cuda.graph."
        )
