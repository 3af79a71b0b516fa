"""Building, its child process, and the errors that it gives."""

import _thread
import re
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest
import torch
import torchvision
from torch import nn

import torch2engine as t2e
from torch2engine._build.builder import choice, job
from torch2engine._build.rewrites import catalog
from torch2engine._core.child import ChildDiedError, run_in_child
from torch2engine._core.gpu.devices import gpu_index
from torch2engine._core.gpu.tensorrt import VARIANTS, TensorRTVariant

from ..helpers import ROOT, graph, linear, module, python


def builder_processes():
    return [
        child
        for child in psutil.Process().children(recursive=True)
        if "torch2engine._core.child" in " ".join(child.cmdline())
    ]


def during_the_build(monkeypatch, action):
    """Calls `action` when the real builder reports that it has begun."""

    def run(module, request, timeout, listen):
        def act(event):
            listen(event)
            if event.get("stage") == "parse":
                action()

        return run_in_child(module, request, timeout, act)

    monkeypatch.setattr(job, "run_in_child", run)


def test_the_stages_alone(tmp_path):
    exported = t2e.export_onnx(linear(), torch.randn(2, 4), dynamic_axes={"x": {0: "batch"}})
    exported.save(tmp_path / "m.onnx")
    for source in (exported, tmp_path / "m.onnx"):
        engine = t2e.build_engine(source, profiles=[{"batch": (1, 2, 4)}, {"batch": (5, 8, 8)}], workspace=1 << 28)
        engine.save(tmp_path / "m.engine")
        assert (tmp_path / "m.engine").read_bytes() == engine.plan
        assert len(engine.graph.engine_spec.profiles) == 2
    with pytest.raises(t2e.InputError, match="'batch', of unknown size"):
        t2e.build_engine(tmp_path / "m.onnx")
    assert not builder_processes()


@pytest.mark.parametrize("progress", [None, True])
def test_the_progress_bar_is_silent_off_a_terminal(capfd, progress):
    t2e.convert(linear(), torch.randn(2, 4), progress=progress)
    out, err = capfd.readouterr()
    assert (out, "Building engine" in err, bool(err)) == ("", bool(progress), bool(progress))


def test_one_error_lists_every_blocker_with_its_place_and_a_graph_that_fails(monkeypatch):
    monkeypatch.setattr(catalog, "REWRITES", [])
    grid = module(lambda self, theta: nn.functional.affine_grid(theta, (1, 1, 2, 2), align_corners=False))
    model = module(lambda self, x, ids: (self.grid(x.relu()) + 1, (ids | 5).abs()), grid=grid)
    with pytest.raises(t2e.BuildError) as caught:
        t2e.convert(model, (torch.randn(1, 2, 3), torch.arange(4)), exporter="torchscript", fallback="error")
    blockers = caught.value.blockers
    assert sorted((blocker.operator, blocker.submodule) for blocker in blockers) == [
        ("AffineGrid", "grid"),
        ("BitwiseOr", ""),
    ]
    for blocker in blockers:
        assert re.search(r"test_build.py:\d+$", blocker.location)
        assert blocker.remedy in str(caught.value)
        assert [node.op_type for node in onnx.load(blocker.reproducer).graph.node if node.op_type != "Constant"] == [
            blocker.operator
        ]
    with pytest.raises(t2e.BuildError):
        t2e.build_engine(blockers[0].reproducer)


def test_a_node_that_tensorrt_does_not_name_is_found_by_bisection(monkeypatch):
    monkeypatch.setattr(catalog, "REWRITES", [])
    text = """g (float[4] x, int64[4] i) => (float[4] y) {
        a = Relu(x)  b = Sin(a)  c = ScatterND<reduction="max">(b, j, b)  d = Cos(c)  y = Exp(d)
        j = Unsqueeze(i, one)  one = Constant<value_ints=[1]>() }"""
    monkeypatch.setattr(job, "Refusal", lambda stage, reason, node="", make=job.Refusal: make(stage, reason))
    with pytest.raises(t2e.BuildError) as caught:
        t2e.build_engine(graph(text))
    assert [blocker.operator for blocker in caught.value.blockers] == ["ScatterND"]


def test_unknown_operators_are_all_listed():
    text = "g (float[4] x) => (float[4] y) { a = acme.First(x)  b = Relu(a)  y = acme.Second(b) }"
    with pytest.raises(t2e.BuildError, match="plugins=") as caught:
        t2e.convert(graph(text))
    assert [blocker.operator for blocker in caught.value.blockers] == ["First", "Second"]


def test_a_profile_that_tensorrt_only_warns_about_is_an_error():
    text = "g (float[n] x) => (float[2, 2] y) { s = Constant<value_ints=[2, 2]>()  y = Reshape(x, s) }"
    with pytest.raises(t2e.BuildError, match="Reshape"):
        t2e.build_engine(graph(text), profiles={"n": (2, 4, 6)})


def test_roi_align_as_it_is_cannot_end_this_process(monkeypatch):
    """TensorRT-RTX 1.6 aborts on it where there is a GPU, and refuses it elsewhere."""
    if "plugins" not in choice.choose_variant(gpu_index(None)).lacks:
        pytest.skip("this TensorRT has RoiAlign")
    monkeypatch.setattr(catalog, "REWRITES", [])
    model = module(lambda self, x, rois: torchvision.ops.roi_align(x.relu(), rois, 2, 1.0, 2))
    with pytest.raises(t2e.BuildError) as caught:
        t2e.convert(
            model,
            (torch.randn(1, 2, 8, 8), torch.tensor([[0.0, 1, 1, 5, 5]])),
            exporter="torchscript",
            fallback="error",
        )
    assert [blocker.operator for blocker in caught.value.blockers] == ["RoiAlign"]


def test_a_builder_that_dies_is_a_build_error(monkeypatch):
    during_the_build(monkeypatch, lambda: builder_processes()[0].kill())
    with pytest.raises(t2e.BuildError, match="crashed"):
        t2e.build_engine(graph("g (float[4] x) => (float[4] y) { y = Relu(x) }"))


def test_a_builder_that_hangs_is_stopped(monkeypatch):
    during_the_build(monkeypatch, lambda: builder_processes()[0].suspend())
    with pytest.raises(t2e.BuildError, match="did not finish within 3 s"):
        t2e.build_engine(graph("g (float[4] x) => (float[4] y) { y = Relu(x) }"), timeout=3)
    assert not builder_processes()


def test_ctrl_c_stops_the_build(monkeypatch):
    during_the_build(monkeypatch, lambda: (builder_processes()[0].suspend(), _thread.interrupt_main()))
    with pytest.raises(KeyboardInterrupt):
        t2e.convert(linear(), torch.randn(2, 4))
    assert not builder_processes()


def test_an_abort_is_reported_with_its_last_words(tmp_path, monkeypatch):
    (tmp_path / "doomed.py").write_text(
        "import os\ndef work(job, send):\n    os.write(2, b'out of cheese')\n    os.abort()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ChildDiedError, match="crashed.*out of cheese"):
        run_in_child("doomed", {}, 60)


def test_the_child_ends_when_its_parent_is_killed(tmp_path):
    (tmp_path / "sleeper.py").write_text(
        "import os, time\ndef work(job, send):\n    send({'pid': os.getpid()})\n    time.sleep(600)\n"
    )
    script = f"import sys; sys.path += [{str(tmp_path)!r}]; from torch2engine._core.child import run_in_child as run; "
    script += "run('sleeper', {}, 600, lambda event: print(event['pid'], flush=True))"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=ROOT) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    for _ in range(300):
        if not child.is_running() or child.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    pytest.fail("the child is still running")


def test_a_script_needs_no_main_guard(tmp_path):
    script = "import onnx, torch2engine\nprint('once')\nprint(len(torch2engine.build_engine('m.onnx').plan) > 0)\n"
    (tmp_path / "script.py").write_text(script)
    onnx.save(graph("g (float[4] x) => (float[4] y) { y = Relu(x) }"), tmp_path / "m.onnx")
    assert python("script.py", cwd=tmp_path).stdout.split() == ["once", "True"]


def test_with_no_working_flavour_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(TensorRTVariant, "installed", False)
    monkeypatch.setattr(choice, "problem_with", choice.problem_with.__wrapped__)
    with pytest.raises(t2e.EnvironmentProblem, match=r"torch2engine\[rtx\]"):
        t2e.build_engine(graph("g (float[4] x) => (float[4] y) { y = Relu(x) }"))


def test_a_plugin_library_that_cannot_be_used_is_an_error(tmp_path):
    assert any(variant.installed for variant in VARIANTS.values())
    with pytest.raises(t2e.EnvironmentProblem, match="plugin"):
        t2e.convert(
            graph("g (float[4] x) => (float[4] y) { y = Relu(x) }"),
            np.ones(4, np.float32),
            plugins=[tmp_path / "none.so"],
        )
