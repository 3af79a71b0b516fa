"""The retry loop: what runs how often, which retry follows which failure, and the time budget."""

import gc
from collections import Counter

import pytest
import torch
import torchvision
import transformers
from torch import nn

import torch2engine as t2e
from torch2engine import build
from torch2engine._build.rewrites import catalog
from torch2engine._core.retry import MOST_BUILDS, AttemptFailed, Failure, InUse, Reduce, Strategy, next_strategy
from torch2engine._export import decomposing, describe
from torch2engine._runtime.on_onnxruntime import CpuSession
from torch2engine._verify import findings
from torch2engine._verify.findings import MismatchError
from torch2engine._verify.model_runner import ModelRunner

from ..helpers import assert_same, linear, module, small_cnn


@pytest.fixture
def counts(monkeypatch):
    """Counts the real exports, builds, ONNX Runtime loads and runs, and PyTorch runs by device."""
    seen = Counter()

    def count(owner, name, label):
        real = getattr(owner, name)

        def counted(*args, **kwargs):
            seen[label(*args) if callable(label) else label] += 1
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(describe, "run_exporter", "exports")
    count(build, "run_builder", "builds")
    count(CpuSession, "__init__", "loads")
    count(CpuSession, "run", "runs")
    count(ModelRunner, "call", lambda runner, *_: runner.device.type)
    return seen


def text_model():
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    model = module(lambda self, ids, mask: self.bert(ids, mask)[0], bert=transformers.BertModel(config))
    return model, [(torch.randint(50, size), torch.ones(size, dtype=torch.long)) for size in ((2, 6), (4, 9))]


def image_model():
    return torchvision.models.resnet18(num_classes=4).eval(), [(torch.randn(n, 3, 32, 32),) for n in (2, 4)]


def strategies(fast):
    return [attempt["strategy"] for attempt in fast.report.attempts]


@pytest.mark.parametrize("make", [text_model, image_model])
def test_a_conversion_exports_and_builds_once_and_runs_onnx_runtime_only_in_place_of_a_gpu(counts, make):
    model, calls = make()
    fast = t2e.convert(model, samples=calls, precision="fp16", fallback="error")
    checked = len(fast.report.checked)
    assert (counts["exports"], counts["builds"], fast.report.reduced_share) == (1, 1, 1)
    if torch.cuda.is_available():
        assert (counts["loads"], counts["runs"], counts["cpu"]) == (0, 0, 1)
    else:
        assert (counts["loads"], counts["runs"]) == (1, checked)
        assert counts["cpu"] <= checked + 4  # Two runs to look for state, one simulated, and the file's test case.
    assert [(each["strategy"], each["failure"]) for each in fast.report.attempts] == [("torchscript", "")]
    assert 0 < fast.report.attempts[0]["seconds"] <= sum(fast.report.seconds.values()) + 1
    assert "1. torchscript" in str(fast.report)


@pytest.mark.gpu
def test_a_model_that_cannot_run_on_the_gpu_has_its_reference_on_the_cpu(counts):
    offsets = [torch.arange(6.0)]
    model, x = module(lambda self, x: self.layer(x) + offsets[0], layer=nn.Linear(4, 6)), torch.randn(2, 4)
    fast = t2e.convert(model, x, precision="fp16", fallback="error")
    assert (counts["cuda"], counts["runs"], fast.report.reduced_share) == (1, 0, 1)
    assert_same(model(x), fast(x), 1e-2)


@pytest.mark.gpu
def test_the_reference_is_the_model_where_the_user_has_it():
    model, x = module(lambda self, x: x + 1 if x.is_cuda else x - 1), torch.randn(3)
    assert_same(x - 1, t2e.convert(model, x, fallback="error")(x))


def test_an_engine_for_the_samples_path_reuses_the_export_and_the_build(counts):
    def forward(self, x):
        return nn.functional.conv1d(x + 1 if x.shape[2] % 4 else x, self.layer.weight)

    model = module(forward, layer=nn.Conv1d(2, 3, 4))
    samples, threshold = [torch.randn(1, 2, 8), torch.randn(1, 2, 32)], gc.get_threshold()
    with pytest.warns(t2e.ConversionWarning, match="stays in PyTorch"):
        fast = t2e.convert(model, samples=samples, exporter="dynamo")
    assert (counts["exports"], counts["builds"], gc.get_threshold()) == (1, 1, threshold)
    for x in (torch.randn(1, 2, 12), torch.randn(1, 2, 13)):
        assert_same(model(x), fast(x))


def wrong_tanh(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", [])
    t2e.register_rewrite("Tanh")(lambda node, ops: ops.Sigmoid(node.inputs[0]))
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()


def test_a_graph_that_has_failed_is_not_built_again(counts, monkeypatch):
    """Several strategies lead to the same graph here, as it has nothing for them to change."""
    monkeypatch.setattr(catalog, "_registered", [])
    t2e.register_rewrite("Tanh")(lambda node, ops: ops.Sigmoid(node.inputs[0]))
    built, real = [], build.run_builder
    monkeypatch.setattr(build, "run_builder", lambda graph, how: built.append((graph, how.tf32)) or real(graph, how))
    with pytest.raises(t2e.VerificationError, match="a rewrite caused it"):
        t2e.convert(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4), precision="fp16", fallback="error")
    distinct = {(graph.skeleton.SerializeToString(), tf32) for graph, tf32 in built}
    assert len(distinct) == len(built) <= 2 * MOST_BUILDS
    assert counts["exports"] <= 4


def test_the_time_budget_lets_the_first_attempt_finish_and_stops_the_rest(counts, monkeypatch):
    x = torch.randn(2, 4)
    assert len(t2e.convert(linear(), x, time_budget=1e-3).engines) == 1
    counts.clear()
    with pytest.raises(t2e.VerificationError, match="(?s)relative L2 error.*time_budget=0.001 s ran out"):
        t2e.convert(wrong_tanh(monkeypatch), x, time_budget=1e-3)
    assert (counts["exports"], counts["builds"]) == (1, 1)
    with pytest.raises(t2e.InputError, match="time_budget=0 is not allowed"):
        t2e.convert(linear(), x, time_budget=0)


def test_all_axes_that_fail_at_size_one_are_raised_in_one_retry(counts, monkeypatch):
    monkeypatch.setattr(decomposing, "_registered", [])
    t2e.register_decomposition(torch.tanh)(
        lambda x: 2 * torch.sigmoid(2 * x) - 1 + (x.shape[1] - 2) * (x.shape[2] - 2) // 99
    )
    model, calls = module(lambda self, x: torch.tanh(x)), [torch.randn(2, 3, 4), torch.randn(3, 5, 6)]
    fast = t2e.convert(model, samples=calls, exporter="torchscript", fallback="error")
    assert [low for low, _, _ in fast.report.profiles[0].values()] == [1, 3, 4]
    assert (counts["builds"], strategies(fast)) == (2, ["torchscript", "torchscript, x_1 and x_2 not from 1"])


def test_the_cache_remembers_which_exporter_won(counts):
    def forward(self, x):
        return x.exp() if torch.jit.is_tracing() else x.tanh()

    model, x = module(forward), torch.randn(5)
    assert t2e.convert(model, x, fallback="error").report.exporter == "dynamo"
    counts.clear()
    again = t2e.convert(model, x, fallback="error")
    assert (again.report.from_cache, counts["exports"], counts["builds"]) == (True, 2, 0)
    assert_same(x.tanh(), again(x))


@pytest.mark.parametrize("kind", [Failure.PARSE, Failure.BUILD, Failure.ROUNDING, Failure.WRONG])
def test_retries_end_within_six_builds_and_the_last_is_in_float32(kind):
    strategy, tried = Strategy("torchscript"), []
    while strategy is not None:
        tried.append(strategy)
        reduced = strategy.reduce is not Reduce.NOTHING
        axes = frozenset({"height"} if "height" not in strategy.raised else {"batch"})
        used = InUse(strategy.optimize, reduced, reduced, strategy.tf32, axes)
        strategy = next_strategy(strategy, AttemptFailed.of(kind, t2e.BuildError("no"), used), len(tried))
    assert 3 < len(tried) <= MOST_BUILDS
    assert tried[-1].reduce is Reduce.NOTHING


@pytest.mark.parametrize(("second_error", "rounds"), [(0.011, [1, 2]), (0.2, [1])])
def test_more_layers_stay_in_float32_after_a_narrow_miss_and_then_all(second_error, rounds):
    strategy, tried = Strategy("torchscript"), []
    while strategy.reduce is not Reduce.NOTHING:
        miss = MismatchError(findings.TestInput("the example", (), (), True), "no", [0.01])
        miss.error = second_error if tried else 0.014
        failure = AttemptFailed(
            Failure.COMPUTE_ROUNDING, t2e.VerificationError, "no", None, InUse(True, True, True), miss
        )
        tried.append(strategy := next_strategy(strategy, failure, len(tried) + 1))
    assert [len(each.misses) for each in tried[:-1]] == rounds


def test_a_type_that_does_not_build_gives_way_to_float32(monkeypatch):
    """The rewrite gives each float16 convolution float32 weights, which TensorRT refuses."""

    def spoil(node, ops):
        is_half = node.inputs[0].dtype.name == "FLOAT16" and node.inputs[1].dtype.name == "FLOAT16"
        return ops.Conv(node.inputs[0], ops.Cast(node.inputs[1], to=1), **node.attributes) if is_half else None

    mismatched = catalog.rewrite("Conv", name="mismatched")(spoil)
    monkeypatch.setattr(build, "rewrites_at_build", lambda variant: [mismatched])
    model, x = small_cnn(), torch.randn(2, 3, 8, 8)
    with pytest.warns(t2e.ConversionWarning, match="No matmul or convolution could run in fp16"):
        fast = t2e.convert(model, x, precision="fp16", fallback="error", cache=False)
    assert strategies(fast)[-1].endswith("all in float32")
    assert {layer["reason"] for layer in fast.report.kept_in_float32} == {"the build failed without it"}
    assert_same(model(x), fast(x))
