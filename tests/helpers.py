import os
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import torch2engine as t2e

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 5e-3 if torch.cuda.is_available() else 1e-4
EXPORTER = os.environ.get("T2E_EXPORTER", "torchscript")
# For tests of what happens around an engine. With no GPU, they skip the build, which would never run.
QUICK = {"simplify": False, "backend": "tensorrt" if torch.cuda.is_available() else "onnxruntime"}
BATCH = {"dynamic_axes": {"x": {0: "batch"}}, "profiles": {"batch": (1, 2, 8)}}


def module(forward, **parts):
    """A module with this `forward`, and these layers and buffers."""
    result = type("Model", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        (result.add_module if isinstance(part, nn.Module) else result.register_buffer)(name, part)
    return result.eval()


def net(forward, **attributes):
    """A module with this `forward`. Tensors among the attributes are not made buffers."""
    result = module(forward)
    for name, value in attributes.items():
        setattr(result, name, value)
    return result.eval()


def linear():
    return module(lambda self, x: self.layer(x).relu(), layer=nn.Linear(4, 6))


def boxes(count, side=30):
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + side / 6 + torch.rand(count, 2) * (side / 3)], 1)


def relative_error(expected, actual):
    expected, actual = expected.double().cpu(), actual.double().cpu()
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_same(expected, actual, tolerance=TOLERANCE):
    """Independent of the library's own comparison."""
    for want, got in zip(tree_leaves(expected), tree_leaves(actual), strict=True):
        want, got = torch.as_tensor(want).detach().cpu(), torch.as_tensor(got).cpu()
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.is_complex():
            assert_same((want.real, want.imag), (got.real, got.imag), tolerance)
        elif want.is_floating_point():
            finite = want.isfinite()
            torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
            assert relative_error(want[finite], got[finite]) <= tolerance
        else:
            assert torch.equal(want, got)


def assert_converts(function, *calls, rewrite=None, **options):
    """Builds one engine for the calls, with verification off, and compares it with `function` on each."""
    model = function if isinstance(function, nn.Module) else module(lambda self, *args: function(*args))
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    fast = t2e.convert(model, samples=calls, **{"fallback": "error", "verify": False, "exporter": EXPORTER, **options})
    assert len(fast.engines) == 1
    assert rewrite is None or rewrite in fast.report.rewrites
    with torch.no_grad():
        for call in calls:
            assert_same(model(*call), fast(*call))
    return fast


def randomize(model):
    """New weights and batch-norm statistics, written in place."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand_like(tensor) + 0.5 if "running_var" in name else torch.randn_like(tensor) * 0.3)
    return model


def small_cnn():
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 8, 3),
        nn.BatchNorm2d(8),
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).eval()


def graph(text, opset=20):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "acme": 1]> {text}')


def run_onnx(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_graph_converts(model, *feeds, rewrite=None, **options):
    fast = t2e.convert(model, samples=feeds, verify=False, **options)
    assert len(fast.engines) == 1
    assert rewrite is None or rewrite in fast.report.rewrites
    for feed in feeds:
        assert_same(run_onnx(model, feed), fast(**feed))
    return fast


def python(*args, **options):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"env": {**os.environ, "PYTHONPATH": path}, **options}
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, check=False, **options)
