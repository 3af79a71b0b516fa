"""Which of the installed TensorRT variants to use."""

from __future__ import annotations

import functools

import onnx.parser

from ..._core.calls.spec import EngineSpec, TensorSpec
from ..._core.gpu import cuda
from ..._core.gpu.tensorrt import RTX, STANDARD, VARIANT_VARIABLE, VARIANTS, TensorRTVariant, chosen_variant
from ..._core.graph.graph import Graph
from ...errors import EnvironmentProblem
from .job import Refusal, Settings, run_builder

_TEST_MODEL = '<ir_version: 8, opset_import: ["": 13]> relu (float[4] x) => (float[4] y) { y = Relu(x) }'


@functools.cache
def problem_with(variant: TensorRTVariant, device: int | None) -> str | None:
    """Why a variant cannot build and load a one-layer engine here, or None if it can."""
    if not variant.installed:
        return "not installed"
    if device is None and not variant.builds_without_gpu:
        return "needs a GPU to build"
    engine_spec = EngineSpec((TensorSpec("x", "float32", (4,)),), (TensorSpec("y", "float32"),))
    outcome = run_builder(
        Graph(onnx.parser.parse_model(_TEST_MODEL), {}, engine_spec), Settings(variant, device, timeout=300)
    )
    return outcome.reason if isinstance(outcome, Refusal) else None


def choose_variant(device: int | None) -> TensorRTVariant | None:
    """The user's choice. Else, with a GPU, the first variant that works on it, and with none, RTX if installed."""
    if chosen := chosen_variant():
        can_try = chosen.installed and (device is not None or chosen.builds_without_gpu)
        return chosen if can_try else require_working(device)
    if device is None:
        return RTX if RTX.installed else None
    installed = [variant for variant in VARIANTS.values() if variant.installed]
    if len(installed) == 1:
        return installed[0]  # A test build would only repeat what the real build shows.
    return require_working(device)


def require_working(device: int | None) -> TensorRTVariant:
    if chosen := chosen_variant():
        if problem := problem_with(chosen, device):
            hint = "" if chosen.installed else f", or run: {chosen.install_hint}"
            raise EnvironmentProblem(
                f"{VARIANT_VARIABLE} chooses {chosen.title}, which cannot build here ({problem}). Unset it{hint}"
            )
        return chosen
    for variant in VARIANTS.values():
        if problem_with(variant, device) is None:
            return variant
    found = "; ".join(f"{variant.title}: {problem_with(variant, device)}" for variant in VARIANTS.values())
    if device is None:
        raise EnvironmentProblem(f"No TensorRT can build without a GPU here ({found}). Run: {RTX.install_hint}")
    raise EnvironmentProblem(
        f"No installed TensorRT supports {cuda.describe(device)} ({found}). "
        f"For data-centre GPUs run: {STANDARD.install_hint}. For RTX GPUs, that or: {RTX.install_hint}"
    )
