"""A conversion is right, or refused with the cause."""

import math

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._build.rewrites import catalog
from torch2engine._export import decomposing

from ..cases import onnx_graphs, small_models
from ..helpers import DEVICE, QUICK, assert_same, linear, module

LENGTH = {"dynamic_axes": {"x": {0: "n"}}, "profiles": {"n": (2, 4, 40)}, "fallback": "error"}


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * 2 if x.shape[0] > 20 else x,
        lambda self, x: x * 2 if x.shape[0] % 2 else x,
        lambda self, x: sum(row for row in x),
        lambda self, x: x / math.sqrt(int(x.shape[0])),
    ],
)
def test_what_is_frozen_at_the_example_is_caught_across_the_profile(forward, exporter):
    with pytest.raises(t2e.VerificationError, match="holds only where"):
        t2e.convert(module(forward), torch.randn(4, 3), exporter=exporter, **LENGTH)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("convolved", [False, True])
def test_a_branch_that_no_probe_meets_is_checked_at_each_call(exporter, convolved):
    def forward(self, x):
        inner = nn.functional.conv1d(x.T, torch.ones(3, 3, 2)).T if convolved else x
        return inner * 2 if inner.shape[0] + int(convolved) == 11 else inner + 1

    model = module(forward)
    fast = t2e.convert(model, torch.randn(4, 3), exporter=exporter, **LENGTH)
    with pytest.raises(t2e.InputError, match="test_verify.py"):
        fast(torch.randn(11, 3))
    x = torch.randn(12, 3)
    assert_same(model(x), fast(x))


def test_a_branch_on_values_is_guarded_when_only_one_side_was_seen():
    model, (dim, bright) = small_models.value_branch()
    options = {"dynamic_axes": {"image": {0: "batch"}}, "profiles": {"batch": (1, 2, 3)}}
    with pytest.raises(t2e.InputError, match=r"`if image.max\(\) > 1:`"):
        t2e.convert(model, dim, fallback="error", **options)(*bright)
    assert_same(model(*bright), t2e.convert(model, dim, **options)(*bright))


@pytest.mark.parametrize(
    "read", [lambda x: math.sqrt(x.max()), lambda x: int(x.sum()), lambda x: x.numpy().max().item()]
)
def test_a_value_read_into_python_is_a_blocker(read):
    with pytest.raises(t2e.ExportError, match="freeze.*\n.*test_verify.py"):
        t2e.export_onnx(module(lambda self, x: x * read(x)), torch.rand(5) + 1, exporter="torchscript", verify=False)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x / x.max().item(),
        lambda self, x: x * x.tolist()[1],
        lambda self, x: x.data + 1,
        lambda self, x: torch.tensor([x[0], x[2], 1.0]),
    ],
)
def test_values_that_are_captured(forward):
    model, x = module(forward), torch.rand(3) * 5
    assert_same(model(x), t2e.convert(model, torch.rand(3), exporter="torchscript", verify=False, fallback="error")(x))


@pytest.mark.parametrize(
    "test", [lambda x: 3 in x, lambda x: torch.equal(x, x.flip(0)), lambda x: torch.allclose(x, x.flip(0))]
)
def test_other_ways_to_a_python_bool_are_guarded(test):
    model = module(lambda self, x: x + 1 if test(x) else x - 1)
    fast = t2e.convert(model, torch.tensor([1.0, 2.0]), exporter="torchscript", fallback="error")
    with pytest.raises(t2e.InputError, match="was False"):
        fast(torch.tensor([3.0, 3.0]))


def test_an_assertion_holds_in_the_engine():
    def forward(self, x):
        torch._assert((x > 0).all(), "positive only")
        return x.log()

    fast = t2e.convert(module(forward), torch.rand(3) + 1, fallback="error")
    with pytest.raises(t2e.InputError, match="positive only"):
        fast(-torch.ones(3))


def test_a_wrong_export_is_blamed_with_its_layer(monkeypatch):
    monkeypatch.setattr(decomposing, "_registered", [])
    t2e.register_decomposition(torch.tanh)(torch.sigmoid.__call__)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    with pytest.raises(t2e.VerificationError, match="export caused it") as caught:
        t2e.convert(model, torch.randn(2, 4), exporter="torchscript", fallback="error")
    assert [(blocker.operator, blocker.submodule) for blocker in caught.value.blockers] == [("Sigmoid", "1")]


def test_a_submodule_is_not_blamed_for_what_it_passes_on(monkeypatch):
    monkeypatch.setattr(decomposing, "_registered", [])
    t2e.register_decomposition(torch.tanh)(torch.sigmoid.__call__)
    extra = module(lambda self, x: [x, x.exp()])
    model = module(lambda self, x: self.last(sum(self.extra(x.cos()))), extra=extra, last=nn.Tanh())
    with pytest.raises(t2e.VerificationError) as caught:
        t2e.convert(model, torch.randn(2, 4), exporter="torchscript", fallback="error")
    assert [blocker.submodule for blocker in caught.value.blockers] == ["last"]


@pytest.mark.parametrize("gap", [2e-6, 4e-4])
def test_a_tie_in_an_earlier_selection_may_change_a_row_in_the_middle(monkeypatch, gap):
    """The graph favours row 30 over row 29 by twice their gap. Only the smaller gap is a tie."""

    def forward(self, x):
        rows = x[torch.tanh(x[:, 0]).topk(30).indices, 1:]
        return rows[rows[:, 0].argsort(descending=True)]

    x = torch.rand(40, 3)
    x[:, 0] = torch.linspace(0.4, 0.01, 40)
    x[30, 0], x[29:31, 1] = x[29, 0] - gap, torch.tensor([0.3, 0.7])
    monkeypatch.setattr(decomposing, "_registered", [])
    t2e.register_decomposition(torch.tanh)(lambda x: x + 2 * gap * (torch.arange(40) == 30))
    options = {"exporter": "torchscript", "fallback": "error", "tolerance": 1e-3}
    if gap < 1e-5:
        assert "2 that a tie kept or dropped" in t2e.convert(module(forward), x, **options).report.notes[0]
    else:
        with pytest.raises(t2e.VerificationError, match="On the example"):
            t2e.convert(module(forward), x, **options)


def test_a_wrong_rewrite_is_blamed_with_its_layer(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", [])
    t2e.register_rewrite("Tanh")(lambda node, ops: ops.Sigmoid(node.inputs[0]))
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    with pytest.raises(t2e.VerificationError, match="a rewrite caused it") as caught:
        t2e.convert(model, torch.randn(2, 4), exporter="torchscript", fallback="error")
    assert caught.value.blockers[0].submodule == "1"


@pytest.mark.gpu
def test_tensorrt_is_blamed_with_its_layer(monkeypatch):
    """Without its rewrite, TensorRT gives a loop that stops early all 50 rows."""
    monkeypatch.setattr(catalog, "REWRITES", [])
    model, feeds = onnx_graphs.loop_bounded()
    with pytest.raises(t2e.VerificationError, match="TensorRT caused it") as caught:
        t2e.convert(model, feeds[0])
    assert [blocker.operator for blocker in caught.value.blockers] == ["Loop"]


def test_what_could_not_be_checked_is_in_the_report():
    """On a GPU, looking up position 30 of 16 would end CUDA for the process."""
    model = module(
        lambda self, x: x + self.table(torch.arange(x.shape[0], device=x.device)), table=nn.Embedding(16, 3)
    ).to(DEVICE)
    report = t2e.convert(model, torch.randn(4, 3, device=DEVICE), **LENGTH).report
    assert "the largest shapes (n=40): the original does not take" in report.unchecked[0]


def test_a_verify_function_gets_the_models_own_structure():
    seen = []
    model = module(lambda self, x: {"y": x + 1})
    t2e.convert(
        model, torch.ones(2), verify=lambda expected, actual: not seen.append((expected["y"].sum(), actual["y"].sum()))
    )
    assert seen[0] == (4, 4)
    with pytest.raises(t2e.VerificationError, match="returned False"):
        t2e.convert(linear(), torch.ones(2, 4), verify=lambda *_: False, exporter="torchscript", fallback="error")


def test_random_outputs_are_compared_by_distribution_and_stay_random():
    fast = t2e.convert(
        module(lambda self, x: (x + 0.1 * torch.randn_like(x), x * 2)), torch.randn(2000), fallback="error"
    )
    assert fast.report.notes == ["output.0 is random, so only its distribution was compared"]
    draws = [fast(torch.zeros(2000))[0] for _ in range(4)]
    assert 0.12 < (draws[2] - draws[3]).std() < 0.16


@pytest.mark.parametrize(
    ("offset", "factor", "options", "passes"),
    [(40, 1, {}, True), (40, 1.02, {}, False), (40, 1, {"tolerance": 1e-2}, False), (400, 1, {}, False)],
)
def test_a_16_bit_original_may_be_a_little_less_exact_than_its_engine(offset, factor, options, passes, monkeypatch):
    """The model's sum rounds its input by about 1.5%, or 12% with the larger offset. The rewrite does not round."""
    monkeypatch.setattr(catalog, "_registered", [])
    t2e.register_rewrite("Sub")(lambda node, ops: ops.Mul(node.inputs[0].producer().inputs[0], factor))
    model = module(lambda self, x: (x + offset - offset) * self.gain)
    model.gain = nn.Parameter(torch.full((256,), 2.0).half())
    x, options = (
        (0.6 * torch.randn(4, 256)).half(),
        {**QUICK, "exporter": "torchscript", "fallback": "error", **options},
    )
    monkeypatch.setattr("torch2engine._pipeline.results.synthetic_call", lambda *_, **__: [x.numpy()])
    if not passes:
        with pytest.raises(t2e.VerificationError, match="relative L2 error"):
            t2e.convert(model, x, **options)
        return
    fast = t2e.convert(model, x, **options)
    assert "the original in float32" in str(fast.report)
    assert_same(2 * x, fast._program.parts[0].test_case.outputs[0].read().copy(), 1e-3)
