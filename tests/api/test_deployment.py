"""Files on other machines, without their graph, as raw plans, and without PyTorch."""

import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._core.arrays import StoredArray
from torch2engine._core.storage import archive
from torch2engine._core.storage.spool import spooled
from torch2engine._pipeline import rebuild as _rebuild

from ..helpers import BATCH, ROOT, assert_same, graph, linear, module, python

WITHOUT_TORCH = """
import sys, numpy, torch2engine as t2e
sys.modules["torch"] = None
print(t2e.load_numpy(sys.argv[1])(numpy.ones((1, 4), "float32"), scale=2)["y"].round(2).tolist()[0][2] > 0)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def forward(self, x, extra, gain=2):
        y = self.layer(x) * gain + extra["offset"].float()
        return {"y": y, "rest": (y.sum().double(), x[x > 0])}

    torch.manual_seed(0)
    model, path = module(forward, layer=nn.Linear(4, 6)), tmp_path_factory.mktemp("saved") / "m.t2e"
    axes = {"dynamic_axes": {"x": {0: "n"}}, "profiles": [{"n": (1, 2, 4)}, {"n": (5, 8, 8)}]}
    t2e.convert(model, (torch.randn(2, 4), {"offset": torch.arange(6)}), fallback="error", **axes).save(path)
    return model, path


def with_plan(path, plan, **changes):
    program = archive.load_program(path, {})
    part = program.parts[0]
    part = replace(part, engine=replace(part.engine, stored_plan=spooled(plan), version="0.1"), **changes)
    archive.save_program(replace(program, parts=[part]), path)
    return part


def test_numpy_arrays_get_the_same_structure_and_checks(saved):
    model, path = saved
    fast, offset = t2e.load_numpy(path), np.arange(6)
    for rows in (1, 7, 3, 3, 3):
        x = np.random.default_rng(rows).normal(size=(4, rows)).astype("f").T[::-1]
        result = fast(x, extra={"offset": offset})
        assert (list(result), type(result["y"]), type(result["rest"])) == (["y", "rest"], np.ndarray, tuple)
        assert_same(model(torch.tensor(x.copy()), {"offset": torch.arange(6)}), result)
    for bad, message in ((x.astype("d"), "dtype float64"), (np.ones((9, 4), "f"), "n=9"), (x.tolist(), "a list of 3")):
        with pytest.raises(t2e.InputError, match=message):
            fast(bad, {"offset": offset})
    with pytest.raises(t2e.InputError, match="'gain' is 3"):
        fast(x, {"offset": offset}, gain=3)


def test_load_numpy_needs_no_torch():
    """On a GPU, this rebuilds the file's plan too."""
    done = python("-c", WITHOUT_TORCH, ROOT / "tests/data/format-1.t2e")
    assert (done.returncode, done.stdout.strip()) == (0, "True"), done.stderr[-2000:]
    assert "PyCUDA" not in done.stderr


def test_a_file_without_its_graph_is_smaller_and_names_versions(tmp_path):
    model, x = nn.Linear(256, 256), torch.randn(2, 256)
    fast = t2e.convert(model, x)
    fast.save(tmp_path / "whole.t2e")
    fast.save(tmp_path / "bare.t2e", graph=False)
    assert (tmp_path / "whole.t2e").stat().st_size - (tmp_path / "bare.t2e").stat().st_size > 256 * 256 * 4
    if torch.cuda.is_available():
        loaded = t2e.load(tmp_path / "bare.t2e")
        assert_same(model(x), loaded(x))
        with pytest.raises(t2e.InputError, match="no graph"):
            loaded.engines[0].graph.save(tmp_path / "m.onnx")
    with_plan(tmp_path / "bare.t2e", b"ftrt from another version")
    with pytest.raises(t2e.LoadError, match=rf"0\.1.*{fast.engines[0].version}.*no graph"):
        t2e.load(tmp_path / "bare.t2e")


@pytest.mark.gpu
def test_a_file_from_a_machine_without_a_gpu_runs(tmp_path):
    script = "import sys, torch, torch2engine as t2e; torch.manual_seed(0); "
    script += "print(t2e.convert(torch.nn.Conv1d(2, 3, 1), torch.ones(1, 2, 4), precision='fp16').save(sys.argv[1]))"
    assert python("-c", script, tmp_path / "m.t2e", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}).returncode == 0
    model, x = nn.Conv1d(2, 3, 1), torch.randn(1, 2, 4)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*rebuilt")
        loaded = t2e.load(tmp_path / "m.t2e")
    assert (loaded.backend, loaded.report.verified_on) == ("tensorrt", "ONNX Runtime (CPU)")
    assert_same(model(x), loaded(x), 1e-2)


@pytest.mark.gpu
def test_a_plan_that_does_not_fit_is_rebuilt_once_and_checked(tmp_path, monkeypatch):
    model, x, path = linear(), torch.randn(2, 4), tmp_path / "m.t2e"
    t2e.convert(model, x).save(path)
    part = with_plan(path, b"ftrt from another version")
    with pytest.warns(t2e.ConversionWarning, match="0.1 does not load.*rebuilt"):
        assert_same(model(x), t2e.load(path)(x))
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", t2e.ConversionWarning)
        patch.setattr(_rebuild, "rebuild", None)
        assert_same(model(x), t2e.load(path)(x))
    wrong = [StoredArray.of(part.test_case.outputs[0].read() + 1, None)]
    with_plan(path, b"ftrt from another version", test_case=replace(part.test_case, outputs=wrong))
    with pytest.raises(t2e.LoadError, match="rebuilt engine is wrong"):
        t2e.load(path)


@pytest.mark.gpu
def test_raw_plans_load(tmp_path):
    model, x = linear(), torch.randn(5, 4)
    t2e.convert(model, x[:2], **BATCH).engines[0].save(tmp_path / "m.engine")
    loaded = t2e.load(tmp_path / "m.engine")
    assert_same([model(x)] * 2, [loaded(x), t2e.load_numpy(tmp_path / "m.engine")(x=x.numpy())])
    with pytest.raises(t2e.InputError, match="x_0 1 to 8"):
        loaded(torch.ones(9, 4))
    loaded.save(tmp_path / "m.t2e")
    assert_same(model(x), t2e.load(tmp_path / "m.t2e")(x))
    sized = graph("g (float[1] x, int64[2] size) => (float[a,b] y) { y = Expand(x, size) }")
    t2e.build_engine(sized, profiles={"size": ([1, 1], [2, 2], [4, 5])}).save(tmp_path / "m.plan")
    assert t2e.load(tmp_path / "m.plan")(torch.ones(1), torch.tensor([3, 5])).shape == (3, 5)
    (tmp_path / "m.plan").write_bytes((tmp_path / "m.plan").read_bytes()[:200])
    with pytest.raises(t2e.LoadError, match="No installed TensorRT loads"):
        t2e.load(tmp_path / "m.plan")


@pytest.mark.no_gpu
def test_a_raw_plan_needs_a_gpu(tmp_path):
    t2e.convert(linear(), torch.ones(2, 4)).engines[0].save(tmp_path / "m.engine")
    with pytest.raises(t2e.EnvironmentProblem, match="takes a GPU"):
        t2e.load(tmp_path / "m.engine")


@pytest.mark.gpu
def test_gpu_arrays_from_any_thread_beside_pytorch(tmp_path):
    driver = pytest.importorskip("pycuda.driver")
    from pycuda import gpuarray

    model = linear().cuda()
    t2e.convert(model, torch.randn(2, 4), **BATCH).save(tmp_path / "m.t2e")
    fast, lock = t2e.load_numpy(tmp_path / "m.t2e"), threading.Lock()

    def work(rows):
        context = driver.Device(0).retain_primary_context()
        context.push()
        try:
            for step in range(30):
                x = np.random.default_rng(step).normal(size=(rows, 8)).astype("f")
                given = gpuarray.to_gpu(x)[:, ::2] if step % 3 == 0 else gpuarray.to_gpu(x[:, ::2].copy())
                on_gpu, on_host = fast(given), fast(x[:, ::2])
                assert (type(on_gpu), type(on_host)) == (gpuarray.GPUArray, np.ndarray)
                with lock:
                    assert_same([model(torch.tensor(x[:, ::2]).cuda())] * 2, [on_gpu.get(), on_host])
            del given, on_gpu
        finally:
            context.pop()
        return fast(x[:, :4]).shape

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, (1, 3, 3, 8))) == [(1, 6), (3, 6), (3, 6), (8, 6)]
