"""Small models that `doctor --full` converts and runs on the user's own GPU and TensorRT."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
import torch
from torch import nn

from .._api.convert import convert
from .._api.load import load
from .._core.arrays import Array
from .._core.comparison import compare_arrays
from .._core.storage.files import temporary_folder
from .._verify.tolerances import tolerance_of
from ..errors import ConversionWarning, VerificationError, brief
from ..runtime import EngineModule

_FLOAT32 = tolerance_of("float32", tf32=True)
_BATCH = {"dynamic_axes": {"input": {0: "batch"}}, "profiles": [{"batch": (1, 2, 4)}, {"batch": (5, 8, 8)}]}


@dataclass(frozen=True)
class Outcome:
    """`result` is "passed", "failed" or "skipped"."""

    check: str
    result: str
    seconds: float
    detail: str


class _SkippedError(Exception):
    """Says what the check needs."""


def _converted(model: Any, *example: Any, **options: Any) -> EngineModule:
    fast: EngineModule = convert(model, *example, fallback="error", cache=False, progress=False, **options)
    return fast


def _compared(fast: EngineModule, pairs: Sequence[tuple[Any, torch.Tensor]], tolerance: float = _FLOAT32) -> str:
    """Raises unless each result is the one expected. Else says what built and ran them, and how close they are."""
    comparisons = [compare_arrays(np.asarray(want), got.cpu().numpy(), tolerance) for want, got in pairs]
    if problem := next((each.problem for each in comparisons if each.problem), None):
        raise VerificationError(f"The result {problem}")
    where = "" if fast.backend == "tensorrt" else ", run on ONNX Runtime"
    return f"{fast.engines[0].built_with}{where}, error {max(each.error for each in comparisons):.1e}"


def _on_module(fast: EngineModule, model: nn.Module, *shapes: tuple[int, ...], tolerance: float = _FLOAT32) -> str:
    return _compared(fast, [(model(x), fast(x)) for x in map(torch.randn, shapes)], tolerance)


def _on_graph(text: str, *feeds: Mapping[str, Array]) -> str:
    """The graph has one output. Verification is off, so that no retry hides a wrong layer."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    session = onnxruntime.InferenceSession(model.SerializeToString())
    fast = _converted(model, samples=feeds, verify=False)
    results = (fast(**feed) for feed in feeds)
    return _compared(fast, [(session.run(None, feed)[0], got) for feed, got in zip(feeds, results, strict=True)])


def _noise(*shape: int) -> Array:
    return torch.randn(shape).numpy()


def _convolutions() -> nn.Module:
    return nn.Sequential(nn.Conv1d(8, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, 8, 1)).eval()


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).eval()


def _profiles() -> str:
    model = _convolutions()
    return _on_module(_converted(model, torch.randn(2, 8, 16), **_BATCH), model, (1, 8, 16), (3, 8, 16), (7, 8, 16))


def _in_precision(precision: str, dtype: str, tolerance: float) -> str:
    model = _perceptron()
    fast = _converted(model, samples=[torch.randn(8, 32) for _ in range(5)], precision=precision)
    if fast.report.precision != dtype:
        raise VerificationError(f"It fell back to {fast.report.precision}: {fast.report.attempts[0]['failure']}")
    return _on_module(fast, model, (8, 32), tolerance=tolerance)


def _non_max_suppression() -> str:
    """More than the 5000 candidates that TensorRT's own layer takes, and half of them with negative scores."""

    def feed(count: int) -> dict[str, Array]:
        starts = np.arange(count) // 2 * 20 + np.arange(count) % 2  # Each box overlaps one other, and by much.
        boxes = np.stack([starts, np.zeros(count), starts + 10, np.full(count, 10)], axis=1)
        scores = torch.randperm(2 * count).numpy().reshape(1, 2, count) / count - 1
        return {"boxes": boxes[None].astype(np.float32), "scores": scores.astype(np.float32)}

    text = """nms (float[1, n, 4] boxes, float[1, 2, n] scores) => (int64[k, 3] y)
        <int64[1] most = {3000}, float[1] overlap = {0.5}> { y = NonMaxSuppression(boxes, scores, most, overlap) }"""
    return _on_graph(text, feed(20), feed(2600))


def _scatter() -> str:
    """Negative indices, and updates that are narrower than the data."""
    text = """scatter (float[4, 4] x, int64[n, 3] at, float[n, 3] updates) => (float[4, 4] y)
        { y = ScatterElements<reduction = "add">(x, at, updates) }"""
    feeds = ({"x": _noise(4, 4), "at": torch.randint(-4, 4, (n, 3)).numpy(), "updates": _noise(n, 3)} for n in (6, 11))
    return _on_graph(text, *feeds)


def _roi_align() -> str:
    """With no sampling ratio, and an empty box."""
    text = """align (float[1, 3, 12, 14] x, float[n, 4] boxes, int64[n] images) => (float[n, 3, 3, 2] y)
        { y = RoiAlign<output_height = 3, output_width = 2>(x, boxes, images) }"""
    boxes = np.array([[1, 1.5, 10.5, 9], [2.2, 3, 5.1, 11], [4, 4, 4, 4], [0, 0, 13, 11]], np.float32)
    feeds = ({"x": _noise(1, 3, 12, 14), "boxes": boxes[:n], "images": np.zeros(n, np.int64)} for n in (2, 4))
    return _on_graph(text, *feeds)


class _Deformable(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer, self.offsets = layer, nn.Conv2d(4, 18, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x, self.offsets(x))


def _deformable_convolution() -> str:
    """From a module, as older releases of ONNX Runtime cannot run a graph with this operator."""
    if importlib.util.find_spec("torchvision") is None:
        raise _SkippedError("needs torchvision")
    model = _Deformable(importlib.import_module("torchvision").ops.DeformConv2d(4, 6, 3, padding=1)).eval()
    return _on_module(_converted(model, torch.randn(2, 4, 7, 8), verify=False), model, (2, 4, 7, 8))


def _nonzero() -> str:
    text = "hits (bool[n, 5] x) => (int64[2, k] y) { y = NonZero(x) }"
    return _on_graph(text, *({"x": _noise(n, 5) > 0} for n in (4, 9)))


def _resize_behind_a_branch() -> str:
    text = """resize (float[1, 2, n] x, bool flag) => (float[1, 2, 9] y) <int64[3] sizes = {1, 2, 9}> {
        picked = If (flag) <then_branch = a () => (float[1, 2, n] sine) { sine = Sin (x) },
                            else_branch = b () => (float[1, 2, n] cosine) { cosine = Cos (x) }>
        y = Resize<mode = "linear">(picked, , , sizes) }"""
    return _on_graph(text, *({"x": _noise(1, 2, n), "flag": np.array(n == 8)} for n in (8, 21)))


def _loop() -> str:
    text = """loop (float[4, 4] x, float[4, 4] w) => (float[4, 4] y) <int64 steps = {3}, bool go = {1}> {
        y = Loop(steps, go, x) <body = step (int64 i, bool c, float[4, 4] old) => (bool d, float[4, 4] new) {
            d = Identity(c)  p = MatMul(old, w)  q = Tanh(p)  new = Add(q, old) }> }"""
    return _on_graph(text, {"x": _noise(4, 4), "w": _noise(4, 4) / 4})


class _Gate(nn.Module):
    """One convolution's kernel reads what the one before it writes, which is where kernels can race."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(256, 256, 3, padding=1) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first, value, gate, last = self.layers
        x = first(x).tanh()
        return last(value(x).tanh() * gate(x).sigmoid())


def _repeated_calls() -> str:
    """Two inputs take turns, so that what one call leaves in memory is wrong for the next."""
    if not torch.cuda.is_available():
        raise _SkippedError("needs a GPU")
    model, inputs = _Gate().eval(), torch.randn(2, 1, 256, 40, 40)
    fast, on_gpu = _converted(model, inputs[0], verify=False), inputs.cuda()
    results = [fast(on_gpu[turn % 2]) for turn in range(100)][4:]  # The first calls may use other kernels.
    if differing := sum(not torch.equal(result, results[turn % 2]) for turn, result in enumerate(results)):
        raise VerificationError(f"{differing} of {len(results)} calls differ from others with the same input.")
    return _compared(fast, [(model(inputs[turn]), results[turn]) for turn in (0, 1)], tolerance_of("float16"))


def _cuda_graphs() -> str:
    if not torch.cuda.is_available():
        raise _SkippedError("needs a GPU")
    model = _convolutions()
    fast = _converted(model, torch.randn(2, 8, 16), **_BATCH)
    detail = _compared(fast, [(model(x), fast(x.cuda())) for x in torch.randn(8, 2, 8, 16)])
    executor: Any = fast._executors[0]
    if not any(state._captured for state in executor._states):
        raise VerificationError("The results are right, but no CUDA graph was captured.")
    return detail


def _refit() -> str:
    fast, other = _converted(_perceptron(), torch.randn(8, 32), refittable=True), _perceptron()
    fast.refit(other)
    return _on_module(fast, other, (8, 32))


def _save_and_load() -> str:
    model = _perceptron()
    with temporary_folder() as folder:
        # Without its graph, a plan that does not load cannot be rebuilt.
        _converted(model, torch.randn(8, 32)).save(folder / "model.t2e", graph=not torch.cuda.is_available())
        return _on_module(load(folder / "model.t2e", cache=False), model, (8, 32))


CHECKS: dict[str, Callable[[], str]] = {
    "two profiles": _profiles,
    "fp16": lambda: _in_precision("fp16", "float16", tolerance_of("float16")),
    "int8": lambda: _in_precision("int8", "int8", tolerance_of("quantized")),
    "NonMaxSuppression": _non_max_suppression,
    "ScatterElements": _scatter,
    "RoiAlign": _roi_align,
    "DeformConv": _deformable_convolution,
    "NonZero": _nonzero,
    "Resize behind If": _resize_behind_a_branch,
    "Loop": _loop,
    "repeated calls": _repeated_calls,
    "CUDA graphs": _cuda_graphs,
    "refit": _refit,
    "save and load": _save_and_load,
}


def run_checks() -> list[Outcome]:
    """Each is named as it begins, so that a crash in native code shows where it happened."""
    outcomes = []
    for number, (name, check) in enumerate(CHECKS.items(), 1):
        print(f"Checking {name} ({number} of {len(CHECKS)})", file=sys.stderr, flush=True)
        start = time.perf_counter()
        with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore", ConversionWarning)
            torch.default_generator.manual_seed(0)
            try:
                result, detail = "passed", check()
            except _SkippedError as need:
                result, detail = "skipped", str(need)
            except Exception as error:  # Whatever goes wrong belongs in the table.
                result, detail = "failed", brief(error, 300)
        outcomes.append(Outcome(name, result, round(time.perf_counter() - start, 1), detail))
    return outcomes


def table(outcomes: Sequence[Outcome]) -> str:
    """In Markdown, for a bug report."""
    rows = [("check", "result", "seconds", "detail"), ("---",) * 4]
    rows += [(each.check, each.result, str(each.seconds), each.detail.replace("|", "\\|")) for each in outcomes]
    return "\n".join(
        f"| {check:<17} | {result:<7} | {seconds:>7} | {detail} |" for check, result, seconds, detail in rows
    )
