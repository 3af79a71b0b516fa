"""onnxsim runs in a child process, so that nothing it does can harm the caller."""

import _thread
import tempfile
import threading

import psutil
import pytest

import torch2engine as t2e
from torch2engine._core.calls.spec import EngineSpec
from torch2engine._core.graph.graph import Graph
from torch2engine._export.simplify import simplified

from ..helpers import graph

GRAPH = Graph(graph("g (float[4] x) => (float[4] y) { a = Identity(x) y = Relu(a) }"), {}, EngineSpec((), (), ({},)))


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Gives the child an onnxsim that runs one statement. Afterwards, no file or process may be left."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.syspath_prepend(tmp_path)
    before = psutil.Process().children()
    (package := tmp_path / "onnxsim").mkdir()
    (package / "__init__.py").touch()
    yield lambda line: (package / "onnx_simplifier.py").write_text(f"import os, time\ndef simplify(*_, **__): {line}")
    assert not list((tmp_path / "temporary").iterdir())
    assert set(psutil.Process().children()) <= set(before)


def test_it_simplifies_silently_and_without_torch(tmp_path, monkeypatch, capfd):
    (tmp_path / "torch.py").write_text("import os\nos.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    assert simplified(GRAPH).operators == {"Relu"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("line", "timeout", "message"),
    [
        ("raise ValueError('bad node')", None, "onnxsim failed.*bad node"),
        ("os.abort()", None, "onnxsim crashed"),
        ("time.sleep(60)", 0.5, "onnxsim did not finish within 0.5 s"),
    ],
)
def test_a_failure_is_an_export_error(plant, line, timeout, message):
    plant(line)
    with pytest.raises(t2e.ExportError, match=message):
        simplified(GRAPH, timeout)


def test_ctrl_c_stops_it(plant):
    plant("time.sleep(60)")
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        simplified(GRAPH)
