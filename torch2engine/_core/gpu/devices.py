"""Which GPU to use."""

from __future__ import annotations

import re
import sys
from typing import Any

from ...errors import EnvironmentProblem, InputError
from . import cuda


def gpu_index(device: Any) -> int | None:
    """The GPU that `device` names, by default the current one. None if there is no GPU and none was named."""
    count = cuda.device_count()
    match = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", "cuda" if device is None else str(device))
    if match is None:
        raise InputError(
            f"device={device!r} is not a GPU like 'cuda:0'. For the CPU, pass backend='onnxruntime' instead."
        )
    if device is None and not count:
        return None
    torch = sys.modules.get("torch")
    current = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
    index = current if match[1] is None else int(match[1])
    if index >= count:
        raise EnvironmentProblem(f"device={device!r} does not exist: this machine has {count} GPU(s).")
    return index


def execution_device(backend: str, device: Any, home: Any = None, for_torch: bool = True) -> int | None:
    """The GPU that runs the calls, or None for ONNX Runtime. `home` is where the model is."""
    if backend == "onnxruntime":
        if device is not None and str(device) != "cpu":
            raise InputError(
                f"backend='onnxruntime' runs on the CPU, so device={device!r} has no meaning. Leave it out."
            )
        return None
    index = gpu_index(home if device is None and str(home).startswith("cuda") else device)
    if index is None and backend == "tensorrt":
        raise EnvironmentProblem("backend='tensorrt' needs an NVIDIA GPU, and none was found. Run: torch2engine doctor")
    torch = sys.modules.get("torch")
    if index is not None and for_torch and torch and not torch.cuda.is_available():
        raise EnvironmentProblem(
            f"This machine has {cuda.describe(index)}, but torch {torch.__version__} cannot use it. "
            "Install a CUDA build of torch that the driver supports, or pass backend='onnxruntime'."
        )
    return index
