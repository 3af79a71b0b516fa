"""How graphs are loaded and run on ONNX Runtime."""

import _thread
import os
import tempfile
import threading
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from torch2engine._core.arrays import StoredArray
from torch2engine._core.calls.spec import EngineSpec, TensorSpec
from torch2engine._core.graph.graph import Graph
from torch2engine._core.storage.spool import Spool
from torch2engine._runtime.on_onnxruntime import CpuSession, OnnxRuntimeExecutor, thread_count
from torch2engine._runtime.pytorch.memory import TorchMemory

from ..helpers import DEVICE, assert_same, graph


def small_graph(text, x, **weights):
    spool, spec = Spool(), TensorSpec("x", x.dtype.name, x.shape)
    stored = {name: StoredArray.of(array, spool) for name, array in weights.items()}
    return Graph(graph(text), stored, EngineSpec((spec,), (replace(spec, name="y"),), ({},)))


def counter():
    """It counts to its input, one step at a time."""
    text = """g (int64 x) => (int64 y) {
        zero = Constant<value_int = 0>()
        y = Loop(x, , zero) <body = step (int64 i, bool go, int64 n) => (bool again, int64 m) {
            again = Identity(go)
            one = Constant<value_int = 1>()
            m = Add(n, one)
        }>
    }"""
    return small_graph(text, np.array(0, np.int64))


def assert_ctrl_c_ends(run):
    threads, timer, start = set(threading.enumerate()), threading.Timer(0.5, _thread.interrupt_main), time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        run()
    for thread in set(threading.enumerate()) - threads:
        thread.join(2)
    assert time.monotonic() - start < 2.5


@pytest.fixture
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_sessions_share_their_weights_and_write_no_files(temporary_folder):
    x, odd, w = np.ones((1, 4096), np.float32), np.ones(3, np.uint8), np.full((4096, 4096), 0.5, np.float32)
    text = "g (float[1, 4096] x, uint8[3] odd, float[4096, 4096] w) => (float[1, 4096] y) { y = MatMul(x, w) }"
    model = small_graph(text, x, odd=odd, w=w)
    before = psutil.Process().memory_info().rss
    sessions = [CpuSession(model) for _ in range(4)]
    for session in sessions:
        np.testing.assert_array_equal(session.run([x])["y"], x @ w)
    assert psutil.Process().memory_info().rss - before < 2 * w.nbytes
    assert model.weights["w"].mapped().ctypes.data % 64 == 0
    assert not list(temporary_folder.iterdir())


def test_a_spool_can_grow_while_it_is_mapped():
    spool = Spool()
    arrays = [np.arange(5), np.arange(3 << 20), np.arange(0), np.arange(7)]
    for expected, mapped in [(array, StoredArray.of(array, spool).mapped()) for array in arrays]:
        np.testing.assert_array_equal(mapped, expected)


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("5,2", 5), ("", 7), ("0", 7), ("many", 7)])
def test_threads_follow_omp_num_threads_or_else_the_affinity(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(7)), raising=False)
    assert thread_count() == expected
    assert CpuSession(counter())._session.get_session_options().intra_op_num_threads == expected


def test_ctrl_c_ends_a_long_loop_and_the_session_still_works():
    session = CpuSession(counter())
    assert session.run([np.array(3)])["y"] == 3
    assert_ctrl_c_ends(lambda: session.run([np.array(30_000_000)]))
    assert session.run([np.array(4)])["y"] == 4


def test_small_calls_need_no_thread_and_a_larger_one_can_be_interrupted(monkeypatch):
    steps = " ".join(f"v{n + 1} = MatMul(v{n}, x)" for n in range(2000))
    x = np.eye(2, dtype=np.float32)
    session = CpuSession(small_graph(f"g (float[n, n] x) => (float[n, n] v2000) {{ v0 = Relu(x) {steps} }}", x))
    for _ in range(3):
        session.run([x])
    with monkeypatch.context() as patch:
        patch.delattr(CpuSession, "_run_in_thread")
        np.testing.assert_array_equal(session.run([x])["v2000"], x)
    assert_ctrl_c_ends(lambda: session.run([np.eye(700, dtype=np.float32)]))


def test_ctrl_c_while_profiling_leaves_no_files(temporary_folder, monkeypatch):
    def interrupted(session):
        assert list(temporary_folder.iterdir())
        raise KeyboardInterrupt

    monkeypatch.setattr(CpuSession, "node_times", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        OnnxRuntimeExecutor(counter(), TorchMemory(torch.device("cpu"))).time_layers([torch.tensor(3)])
    assert caught.tb is not None and not list(temporary_folder.iterdir())


def test_many_tensors_are_copied_at_once():
    sources = [torch.randn(2, 3).t(), torch.randn(0, 2), torch.arange(3), torch.randn(2**17), torch.randn(4) > 0]
    sources = [each.to(DEVICE) for each in (*sources, torch.randn(2).half(), torch.randn(2))] + [torch.tensor(7)]
    sources.append(torch.randn(2, dtype=torch.complex64, device=DEVICE).conj().imag)
    targets = [torch.zeros(each.shape, dtype=each.dtype, device=DEVICE) for each in sources]
    TorchMemory(torch.device(DEVICE)).copy_all(targets, sources)
    assert_same([each.resolve_neg() for each in sources], targets, 0)
