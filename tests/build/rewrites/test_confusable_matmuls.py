import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._build.precision.flops import compute_layers
from torch2engine._core.graph.analysis import typed

from ...helpers import BATCH, DEVICE, QUICK, assert_converts, assert_same, module, randomize, relative_error

NAME = "distinct_matmul_sizes"


def side_by_side(*sizes, bias=False):
    """Each layer has data of its own, so that TensorRT cannot join them."""
    layers = nn.ModuleList(nn.Linear(depth, width, bias) for depth, width in sizes)
    return module(lambda self, x: [f(x[..., n : n + f.in_features]) for n, f in enumerate(self.layers)], layers=layers)


def depths(fast):
    return [node.inputs[1].shape[0] for node in compute_layers(typed(fast._program.parts[0].graph))]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(16, 8), (16, 24)], [16, 40]),
        ([(16, 8), (32, 8)], [16, 56]),
        ([(16, 8), (16, 24), (16, 24), (16, 40)], [40, 16, 16, 64]),
        ([(16, 8), (16, 8), (16, 32), (32, 24)], [16, 16, 16, 32]),
    ],
)
def test_only_sizes_that_differ_by_a_power_of_two_are_padded(sizes, expected):
    model, x = side_by_side(*sizes), torch.randn(3, 40)
    fast = t2e.convert(model, x[:2], **BATCH, **QUICK)
    assert depths(fast) == expected
    assert_same(model(x), fast(x))


def test_fixed_rows_are_left_alone():
    assert depths(t2e.convert(side_by_side((16, 8), (16, 24)), torch.randn(3, 40), **QUICK)) == [16, 16]


def test_matmuls_of_the_same_data_count_as_one_too():
    def forward(self, x):
        return self.out(self.query(x) * self.key(x) + self.value(x))

    model = module(forward, **{name: nn.Linear(16, 16) for name in ("query", "key", "value", "out")})
    assert depths(assert_converts(model, torch.randn(2, 3, 16), torch.randn(2, 5, 16), rewrite=NAME)) == [
        16,
        16,
        16,
        40,
    ]


def test_matmuls_of_the_same_data_share_its_padded_copy():
    def forward(self, x):
        return self.last(self.middle(self.first(x.relu()))), self.one(x) * self.other(x)

    widths = {"first": 16, "middle": 16, "last": 16, "one": 48, "other": 48}
    model = module(forward, **{name: nn.Linear(16, width, bias=False) for name, width in widths.items()})
    fast = t2e.convert(model, torch.randn(2, 16), **BATCH, **QUICK)
    layers = compute_layers(typed(fast._program.parts[0].graph))
    assert layers[-1].inputs[0] is layers[-2].inputs[0] and layers[-1].inputs[0].producer().op_type == "Pad"
    assert_same(model(x := torch.randn(3, 16)), fast(x))


@pytest.mark.parametrize("opset", [9, None])
def test_a_padded_gemm_can_be_refitted(opset):
    model, x = side_by_side((16, 8), (16, 24), bias=True), torch.randn(3, 40)
    fast = t2e.convert(model, x[:2], **BATCH, **QUICK, refittable=True, opset=opset)
    fast.refit(randomize(model))
    assert NAME in fast.report.rewrites
    assert_same(model(x), fast(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "rows"), [([(64, 128), (64, 192)], (8, 81, 122)), ([(512, 512), (512, 1536)], (106, 230))]
)
def test_the_rows_at_which_tensorrt_confuses_two_matmuls(sizes, rows):
    model = side_by_side(*sizes).to(DEVICE)
    fast = t2e.convert(model, samples=[torch.randn(n, 520, device=DEVICE) for n in (2, 256)], precision="fp16")
    for x in (torch.randn(n, 520, device=DEVICE) for n in rows):
        assert_same(model(x), fast(x), 1e-2)
    assert fast.report.reduced_share == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "lengths"), [("fp16", (61, 118, 140, 157)), ("fp32", (131, 155))])
def test_the_lengths_at_which_it_confuses_those_of_a_transformer(precision, lengths):
    layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(1000, 64), *layers, nn.Linear(64, 16)).eval()
    fast = t2e.convert(model, samples=[torch.randint(1000, (2, n)) for n in (8, 256)], precision=precision)
    assert len(fast.report.attempts) == 1
    with torch.no_grad():
        for ids in (torch.randint(1000, (2, length)) for length in lengths):
            assert relative_error(model(ids), fast(ids)) < 1e-2
