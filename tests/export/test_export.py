import time

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import torch2engine as t2e
from torch2engine._export import simplify
from torch2engine._export.torchscript import exporter as torchscript

from ..cases import small_models
from ..helpers import BATCH, assert_same, linear, module, run_onnx

EXPORTERS = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])


@pytest.mark.parametrize(
    ("exporter", "opset"), [("auto", 11), ("auto", 13), ("dynamo", 17), ("dynamo", 18), ("auto", 23)]
)
def test_the_saved_file_is_standard_dynamic_and_at_the_opset(tmp_path, exporter, opset):
    model = linear()
    t2e.export_onnx(model, torch.randn(1, 4), dynamic_axes={"x": [0]}, opset=opset, exporter=exporter).save(
        tmp_path / "m.onnx"
    )
    saved = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [(entry.domain, entry.version) for entry in saved.opset_import] == [("", opset)]
    x = torch.randn(5, 4)
    assert_same([model(x)], run_onnx(saved, {"x": x.numpy()}))


def test_an_opset_that_cannot_hold_the_graph():
    with pytest.raises(t2e.ExportError):
        t2e.export_onnx(module(lambda self, x: nn.functional.grid_sample(x, x)), torch.rand(1, 2, 2, 2), opset=11)


@EXPORTERS
def test_every_weight_keeps_its_trail_to_the_state_dict(exporter):
    """Fresh batch norms are equal by value. After training, the derivation must give each its own weights."""

    def make():
        layers = [
            nn.Conv1d(3, 3, 1),
            nn.BatchNorm1d(3),
            nn.ReLU(),
            nn.Conv1d(3, 3, 1),
            nn.BatchNorm1d(3),
            nn.Linear(5, 2),
        ]
        return nn.Sequential(*layers).eval()

    x, trained = torch.randn(2, 3, 5), make()
    graph = t2e.convert(make(), x, exporter=exporter).engines[0].graph
    for tensor in trained.state_dict().values():
        tensor.add_(torch.rand_like(tensor) if tensor.is_floating_point() else 0)
    state = {name: tensor.numpy() for name, tensor in trained.state_dict().items()}
    derived = ReferenceEvaluator(graph.derivation).run(
        None, {value.name: state[value.name] for value in graph.derivation.graph.input}
    )
    state.update(zip((value.name for value in graph.derivation.graph.output), derived, strict=True))
    assert_same(
        [trained(x)], run_onnx(graph.skeleton, {"input": x.numpy(), **{name: state[name] for name in graph.weights}})
    )


@EXPORTERS
@pytest.mark.parametrize("name", ["lstm_tagger", "two_noises", "tile_positions"])
def test_the_known_faults_of_onnxsim_are_prevented(name, exporter):
    model, samples = small_models.CASES[name]()
    fast = t2e.convert(model, samples=samples, exporter=exporter, fallback="error")
    assert fast.report.simplified
    assert_same(model(*samples[1]), fast(*samples[1]))


@pytest.mark.parametrize("verify", [True, False])
def test_a_wrong_result_from_onnxsim_is_dropped(monkeypatch, verify):
    def corrupt(model, timeout):
        next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
        return model

    monkeypatch.setattr(simplify, "_run_onnxsim", corrupt)
    model, x = linear(), torch.randn(2, 4)
    fast = t2e.convert(model, x, verify=verify)
    assert (fast.report.simplified, "onnxsim was dropped" in fast.report.notes[0]) == (False, True)
    assert_same(model(x), fast(x))


def test_auto_takes_the_other_exporter_where_the_first_lacks_an_operator():
    model, x = module(lambda self, x: torch.log10(x.abs()).addr(x, x)), torch.randn(5)
    fast = t2e.convert(model, x, fallback="error")
    assert fast.report.exporter == "dynamo"
    assert_same(model(x), fast(x))


def test_auto_works_without_the_older_exporter(monkeypatch):
    monkeypatch.setattr(torchscript, "is_available", lambda: False)
    assert t2e.convert(linear(), torch.randn(2, 4), **BATCH).report.exporter == "dynamo"


def test_a_slow_exporter_is_given_up():
    def forward(self, x):
        while torch.jit.is_tracing():
            time.sleep(0.01)
        return x + 1

    with pytest.raises(t2e.ExportError, match="did not finish within 0.5 s"):
        t2e.export_onnx(module(forward), torch.zeros(2), exporter="torchscript", timeout=0.5)


@EXPORTERS
def test_one_error_lists_every_operator_that_the_exporter_lacks(exporter):
    class Inner(nn.Module):
        def forward(self, x):
            return torch.special.bessel_j0(x)

    def forward(self, x):
        return torch.special.bessel_j1(self.inner(x))

    with pytest.raises(t2e.ExportError) as caught:
        t2e.export_onnx(module(forward, inner=Inner()), torch.rand(3), exporter=exporter)
    found = [
        (blocker.operator[-2:], blocker.submodule, "test_export.py:" in blocker.location)
        for blocker in caught.value.blockers
    ]
    assert found == [("j0", "inner", True), ("j1", "", True)]


def test_external_data_reads_back(tmp_path):
    model, x = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 3)), torch.randn(1, 600)
    t2e.export_onnx(model, x).write(tmp_path / "m.onnx", external=True)
    assert (tmp_path / "m.onnx").stat().st_size < 10_000
    assert_same(model(x), t2e.convert(tmp_path / "m.onnx")(np.asarray(x)))
