"""What torch.export alone would refuse, freeze or get wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import torch2engine as t2e
from torch2engine._core.graph.origin import Origin

from ...helpers import assert_converts, assert_same, boxes, module, run_onnx


def convert(model, *calls):
    return assert_converts(model, *calls, exporter="dynamo")


def test_a_branch_on_data_is_guarded():
    def forward(self, x):
        if x.max() > 1:
            x = x / 255
        return x[x > 0].sum() if (x > 0).nonzero().shape[0] == 3 else x

    fast = convert(module(forward), torch.tensor([0.5, 0.2, -1, 0.1]))
    x = torch.tensor([-1, 0.3, 0.9, 0.4])
    assert_same(forward(None, x), fast(x))
    with pytest.raises(t2e.InputError, match="`if x.max\\(\\) > 1:` at .*test_dynamo.py.* was False"):
        fast(x * 9)
    with pytest.raises(t2e.InputError, match="shape\\[0\\] == 3 else x` at .* was True"):
        fast(x.abs())


def test_a_number_that_python_takes_from_data_is_refused():
    model = module(lambda self, x: torch.stack([x] * len(range(x.sum().long()))))
    with pytest.raises(t2e.ExportError, match="read the value 3"):
        t2e.export_onnx(model, torch.ones(3), exporter="dynamo")


def test_a_range_that_the_model_sets_is_a_condition():
    def forward(self, x):
        torch.sym_constrain_range(x.shape[0], max=6)
        return x + 1 if x.shape[0] <= 6 else x

    axes = {"dynamic_axes": {"x": {0: "n"}}, "profiles": {"n": (1, 3, 9)}}
    fast = assert_converts(module(forward), torch.ones(3), exporter="dynamo", **axes)
    with pytest.raises(t2e.InputError, match="n <= 6"):
        fast(torch.ones(7))


def test_nms_may_keep_fewer_than_two_boxes():
    def function(found, scores):
        kept = torchvision.ops.nms(found, scores, 0.5)
        return kept, found.new_zeros(min(kept.shape[0], 2))

    convert(function, (boxes(9), torch.rand(9)), (boxes(1).repeat(4, 1), torch.arange(4.0)))


def test_sizes_are_rounded_as_python_rounds_them():
    def forward(self, x):
        n = len(x)
        return x[: math.ceil(float(n) / 7)], x[: round(n / 2)], x[: 9 + (4 - n) // 7], x[: int(n * 0.29)]

    model = module(forward)
    fast = convert(model, torch.randn(9), torch.randn(110))
    for length in (11, 13, 14, 21, 49, 99):
        x = torch.randn(length)
        assert_same(model(x), fast(x))
    with pytest.raises(t2e.InputError, match="0.29"):  # int(100 * 0.29) is 28.
        fast(torch.randn(100))
    assert "forward" not in vars(model)


def test_pooling_takes_odd_and_even_sizes():
    convert(lambda x: F.max_pool2d(x, 3, 2, 1), torch.randn(1, 2, 8, 9), torch.randn(1, 2, 11, 12))


def test_integers_are_divided_exactly():
    def function(x):
        return [x.div(by, rounding_mode=mode) for by in (7, -8) for mode in ("floor", "trunc")], x >> 3

    convert(function, torch.randint(-(2**31), 2**31, (50,)))


@pytest.mark.parametrize("corners", [False, True])
def test_an_affine_grid_of_a_dynamic_size(corners):
    calls = [(torch.randn(n, 2, 3), torch.zeros(n, 1, n + 1, 2 * n)) for n in (2, 3)]
    convert(lambda theta, x: F.affine_grid(theta, x.shape, corners), *calls)


def test_squeezing_a_dynamic_axis():
    convert(lambda x: (x.squeeze(1) + 1, x[:, :1].squeeze()), torch.randn(2, 3, 4), torch.randn(3, 5, 4))


def test_paddings_that_depend_on_the_size_do_not_pile_up():
    """Without symbols of their own, the formulas for these sizes take sympy minutes."""

    def forward(self, x):
        for _ in range(6):
            n = x.shape[-1]
            x = self.conv(F.pad(x, (0, max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0))))
        return x

    model = module(forward, conv=nn.Conv1d(2, 2, 3, 2))
    graph = t2e.export_onnx(model, samples=[torch.randn(1, 2, n) for n in (200, 333)], exporter="dynamo", timeout=100)
    x = torch.randn(1, 2, 257)
    assert_same([model(x)], run_onnx(graph.model, {"x": x.numpy()})[:1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_packed_sequences_in_any_order(kind):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        outputs, last = self.rnn(packed._replace(data=packed.data.sin()) if kind is nn.GRU else packed)
        return nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True, padding_value=-1), last

    calls = (torch.randn(2, 5, 4), torch.tensor([3, 5])), (torch.randn(3, 7, 4), torch.tensor([2, 4, 1]))
    convert(module(forward, rnn=kind(4, 3, 2, bidirectional=kind is not nn.RNN)), *calls)


def test_every_node_names_its_submodule_and_line():
    def helper(x):
        return x.cumprod(1)

    inner = module(lambda self, x: helper(self.layer(x)), layer=nn.Linear(4, 4))
    model = module(lambda self, x: self.inner(x).tanh(), inner=inner)
    graph = t2e.export_onnx(model, torch.randn(2, 3, 4), exporter="dynamo", simplify=False)
    nodes = [node for node in graph.skeleton.graph.node if node.op_type not in ("Constant", "Identity")]
    origins = {node.op_type: Origin.parse(node.doc_string) for node in nodes}
    first = helper.__code__.co_firstlineno
    assert origins["CumSum"] == origins["Exp"] == Origin("inner", f"{__file__}:{first + 1}")
    assert origins["MatMul"] == Origin("inner.layer", f"{__file__}:{first + 3}")
    assert origins["Tanh"] == Origin("", f"{__file__}:{first + 4}")
    assert all(Origin.parse(node.doc_string).location for node in nodes)
