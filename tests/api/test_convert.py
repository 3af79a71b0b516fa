"""What `convert` takes, what it leaves alone, and what it says."""

import copy
import json
import random
import warnings

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._core.gpu.tensorrt import TensorRTVariant

from ..helpers import BATCH, assert_same, linear, module


def test_the_model_is_left_as_it_was_and_the_result_is_a_snapshot():
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Conv1d(4, 2, 1)).train()
    model[3].eval()
    x, twin = torch.randn(3, 2, 5), copy.deepcopy(model).eval()
    random_state = torch.get_rng_state()
    fast = t2e.convert(model, x)
    assert torch.equal(random_state, torch.get_rng_state())
    assert [layer.training for layer in model] == [True, True, True, False]
    assert_same(twin.state_dict(), model.state_dict(), tolerance=0)
    model[0].weight.data.zero_()
    assert_same(twin(x), fast(x))


def test_axes_and_profile_come_from_the_samples():
    shapes = [(4, 7), (2, 9), (4, 7)]
    samples = ((torch.randn(*shape, 3), torch.randn(shape[0])) for shape in shapes)
    fast = t2e.convert(module(lambda self, x, y: x.sum((1, 2)) + y), samples=samples)
    assert fast.report.inputs == ["x: float32[batch, x_1, 3]", "y: float32[batch]"]
    assert fast.report.to_dict()["profiles"] == [{"batch": [1, 4, 4], "x_1": [1, 7, 9]}]


def test_the_minimum_stays_at_the_smallest_size_where_1_fails():
    fast = t2e.convert(nn.Conv1d(2, 2, 5), samples=[torch.randn(2, 2, 8), torch.randn(3, 2, 12)])
    assert fast.report.to_dict()["profiles"] == [{"batch": [1, 2, 3], "input_2": [8, 8, 12]}]


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_batch_of_one_does_not_freeze_the_batch(exporter):
    model = module(
        lambda self, x: self.layer(x.view(len(x), -1)) + torch.arange(len(x))[:, None], layer=nn.Linear(6, 2)
    )
    fast = t2e.convert(model, torch.randn(1, 2, 3), exporter=exporter, fallback="error", **BATCH)
    for x in (torch.randn(1, 2, 3), torch.randn(7, 2, 3)):
        assert_same(model(x), fast(x))


def test_several_profiles_in_both_notations():
    model = linear()
    profiles = [{"batch": (1, 1, 2)}, {"x": ((6, 4), (8, 4), (9, 4))}]
    fast = t2e.convert(model, torch.randn(2, 4), dynamic_axes={"x": {0: "batch"}}, profiles=profiles)
    for batch in (1, 9, 2, 6, 9, 1, 9):
        x = torch.randn(batch, 4)
        assert_same(model(x), fast(x))
    with pytest.raises(t2e.InputError, match="batch=4.*1 to 2.*or batch 6 to 9"):
        fast(torch.randn(4, 4))


def test_an_input_whose_values_are_a_shape():
    model = module(lambda self, x, size: nn.functional.interpolate(x, (size[0], size[1]), mode="bilinear"))
    x = torch.randn(1, 1, 4, 4)
    fast = t2e.convert(model, samples=[(x, torch.tensor([5, 6])), (x, torch.tensor([9, 12]))])
    for size in torch.tensor([[7, 11], [8, 6], [7, 11], [7, 11]]):
        assert_same(model(x, size), fast(x, size))
    with pytest.raises(t2e.InputError, match=r"'size' sets a shape and holds \[10, 6\]"):
        fast(x, torch.tensor([10, 6]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 5e-2), (torch.float64, 5e-3)])
def test_models_in_other_float_types(dtype, tolerance):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 8)).to(dtype).eval()
    x = torch.randn(2, 3, 4, 4, dtype=dtype)
    assert_same(model(x), t2e.convert(model, x, fallback="error")(x), tolerance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": torch.zeros(2, 4)}, r"samples=\[that\]"),
        ({"samples": {"x": torch.zeros(2, 4)}}, r"samples=\[that\]"),
        ({"samples": [[torch.zeros(2, 4), torch.zeros(2)]]}, "data loader"),
        ({"samples": [torch.zeros(2, 4).half()]}, "call 2.*float16"),
        ({"dynamic_axes": {"y": {0: "n"}}}, r"'y'.*\['x'\]"),
        ({"dynamic_axes": {"x": {2: "n"}}}, "rank 2"),
        ({"dynamic_axes": {}, "samples": [torch.zeros(3, 4)]}, "leaves it fixed"),
        ({"profiles": {"batch": (1, 2, 4)}}, "dynamic_axes names more axes"),
        ({**BATCH, "profiles": {"batch": (4, 2, 8)}}, "min <= opt <= max"),
        ({**BATCH, "profiles": {"batch": (4, 4, 8)}}, "batch=2"),
        ({"exporter": "jit"}, "exporter='jit'"),
        ({"tolerance": -1}, "positive"),
        ({"device": "cpu"}, "backend='onnxruntime'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(t2e.InputError, match=message):
        t2e.convert(linear(), torch.zeros(2, 4), **options)


def test_a_list_of_arguments_gets_a_hint():
    with pytest.raises(t2e.InputError, match=r"torch2trt's \[x\]"):
        t2e.convert(linear(), [torch.zeros(2, 4)])


def test_a_gpu_that_does_not_exist():
    with pytest.raises(t2e.EnvironmentProblem, match="cuda:63"):
        t2e.convert(linear(), torch.zeros(2, 4), device="cuda:63")


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x.add_(1), "its input 'x'"),
        (lambda self, x: x + self.layer.bias.data.add_(1), "its tensor 'layer.bias'"),
        (lambda self, x: x * random.random(), "called twice"),
    ],
)
def test_a_model_that_changes_its_inputs_or_weights_is_refused_unharmed(forward, message):
    model, x = module(forward, layer=nn.LayerNorm(2)), torch.ones(2)
    with pytest.raises(t2e.ExportError, match=message):
        t2e.convert(model, x)
    assert (x.tolist(), model.layer.bias.tolist()) == ([1, 1], [0, 0])


def test_containers_among_the_arguments_change_as_the_model_changes_them(tmp_path):
    def forward(self, x, history, batch):
        history[0].append(x * 2)
        batch["features"] = batch.pop("image") + x
        return x + 1

    def arguments(x):
        return x, [[x]], {"image": -x}

    model = module(forward)
    fast = t2e.convert(model, arguments(torch.ones(2)), fallback="error")
    fast.save(tmp_path / "model.t2e")
    for each in (fast, t2e.load(tmp_path / "model.t2e")):
        ours, theirs = arguments(x := torch.randn(2)), arguments(x)
        inner = ours[1][0]
        assert_same((model(*theirs), theirs), (each(*ours), ours))
        assert ours[1][0] is inner and list(ours[2]) == ["features"]


@pytest.mark.parametrize("indirect", [False, True])
def test_a_shortcut_for_size_one_that_changes_nothing_does_not_bar_size_one(indirect):
    def forward(self, x):
        rows = x.flatten().view(-1, 4) if indirect else x
        return rows.cumsum(0) if rows.shape[0] > 1 else rows

    model, x = module(forward), torch.randn(1, 4)
    assert_same(model(x), t2e.convert(model, torch.randn(2, 4), exporter="torchscript", fallback="error", **BATCH)(x))


def test_the_report():
    report = t2e.convert(linear(), torch.randn(2, 4), opset=17, **BATCH).report
    data = json.loads(json.dumps(report.to_dict()))
    assert (data["opset"], data["engine_share"], list(data["errors"])) == (17, 1.0, ["output"])
    assert {"export", "simplify", "build", "verify"} <= set(data["seconds"])
    assert all(text in str(report) for text in ("batch 1 to 8", "the largest shapes (batch=8)", data["verified_on"]))


def test_the_onnxruntime_backend_needs_no_tensorrt_and_no_warning():
    model, x = linear(), torch.randn(2, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", t2e.ConversionWarning)
        fast = t2e.convert(model, x, backend="onnxruntime")
    assert (fast.backend, fast.engines) == ("onnxruntime", ())
    assert_same(model(x), fast(x))


@pytest.mark.no_gpu
def test_without_a_gpu_the_engine_is_built_and_one_warning_says_what_runs():
    with pytest.warns(t2e.ConversionWarning, match="ONNX Runtime") as caught:
        fast = t2e.convert(linear(), torch.randn(2, 4))
    assert (len(caught), fast.backend, type(fast.engines[0].plan)) == (1, "onnxruntime", bytes)
    with pytest.raises(t2e.EnvironmentProblem, match="needs an NVIDIA GPU"):
        t2e.convert(linear(), torch.randn(2, 4), backend="tensorrt")


@pytest.mark.no_gpu
def test_without_tensorrt_the_warning_names_the_extra(monkeypatch):
    monkeypatch.setattr(TensorRTVariant, "installed", False)
    with pytest.warns(t2e.ConversionWarning, match=r"torch2engine\[rtx\]"):
        assert t2e.convert(linear(), torch.randn(2, 4)).engines == ()
