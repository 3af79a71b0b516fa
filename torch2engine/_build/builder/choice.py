"""Which of the installed TensorRT flavours to use."""

from __future__ import annotations

import functools

import onnx.parser

from ..._core.calls.spec import Contract, TensorSpec
from ..._core.gpu import cuda as _cuda
from ..._core.gpu.tensorrt import FLAVOURS, RTX, STANDARD, Flavour
from ..._core.graph.graph import Graph
from ...errors import EnvironmentProblem
from .job import Refusal, Settings, run_builder

_TRIAL = '<ir_version: 8, opset_import: ["": 13]> trial (float[4] x) => (float[4] y) { y = Relu(x) }'


@functools.cache
def problem_with(flavour: Flavour, device: int | None) -> str | None:
    """Why a flavour cannot build and load a one-layer engine here, or None if it can."""
    if not flavour.installed:
        return "not installed"
    if device is None and not flavour.builds_without_gpu:
        return "needs a GPU to build"
    contract = Contract((TensorSpec("x", "float32", (4,)),), (TensorSpec("y", "float32"),))
    outcome = run_builder(Graph(onnx.parser.parse_model(_TRIAL), {}, contract), Settings(flavour, device, timeout=300))
    return outcome.reason if isinstance(outcome, Refusal) else None


def choose_flavour(device: int | None) -> Flavour | None:
    """With a GPU, the first flavour that works on it. With none, RTX if it is installed."""
    if device is None:
        return RTX if RTX.installed else None
    installed = [flavour for flavour in FLAVOURS.values() if flavour.installed]
    if len(installed) == 1:
        return installed[0]  # A trial would only repeat what the build itself shows.
    return require_working(device)


def require_working(device: int | None) -> Flavour:
    for flavour in FLAVOURS.values():
        if problem_with(flavour, device) is None:
            return flavour
    found = "; ".join(f"{flavour.title}: {problem_with(flavour, device)}" for flavour in FLAVOURS.values())
    if device is None:
        raise EnvironmentProblem(f"No TensorRT can build without a GPU here ({found}). Run: {RTX.install_hint}")
    raise EnvironmentProblem(
        f"No installed TensorRT supports {_cuda.describe(device)} ({found}). "
        f"For data-centre GPUs and Jetson run: {STANDARD.install_hint}. For RTX GPUs, that or: {RTX.install_hint}"
    )
