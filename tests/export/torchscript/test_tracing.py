"""Python that the tracer alone would get wrong: writes through views, and numbers read from tensors."""

import builtins
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import torch2engine as t2e

from ...helpers import QUICK, assert_converts, assert_same, module

VIEWS = [
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[None][0],
    lambda x: x.T,
    lambda x: x.narrow(1, 0, 1),
    lambda x: x.split([1, x.shape[0] - 1])[1],
    lambda x: x.detach(),
]
WRITES = [
    lambda x: F.relu(x, inplace=True),
    lambda x: x.mul_(-2),
    lambda x: x.fill_(3),
    lambda x: x.copy_(x.sin()),
    lambda x: x.__setitem__(0, 7),
    lambda x: x.__setitem__(x < 0, 5),
]
CHAINS = st.lists(st.sampled_from(VIEWS), max_size=2)


@pytest.mark.slow
@settings(max_examples=max(12, settings().max_examples))
@given(st.lists(st.tuples(CHAINS, st.sampled_from(WRITES)), min_size=2, max_size=4))
def test_a_write_reaches_every_view_of_the_tensor(steps):
    def function(x):
        views = []
        whole = x.clone()
        for chain, _ in steps:
            views.append(whole)
            for take in chain:
                views[-1] = take(views[-1])
        for view, (_, write) in zip(views, steps, strict=True):
            write(view)
        return whole, views

    assert_converts(function, torch.rand(5, 6), torch.randn(8, 9))


@given(st.integers(-2, 2), st.sampled_from([(0, 1), (-2, -1), (2, 0)]))
def test_a_diagonal_is_a_view_too(offset, axes):
    def function(x):
        loaded = x.clone()
        diagonal = loaded.diagonal(offset, *axes)
        loaded.mul_(2)
        diagonal.add_(1)
        return loaded, diagonal, x.log().diagonal(offset, *axes), torch.diagonal(x.long(), offset)

    assert_converts(function, torch.rand(4, 5, 3), torch.randn(6, 3, 7) * 3)


def test_a_write_that_changes_nothing_in_the_example_is_kept():
    def forward(self, x):
        boxes = x.clone()
        corners = boxes[:, :2]
        corners.clamp_(min=0)
        boxes.view(-1)[3:].clamp_(max=1)
        return boxes

    model, x = module(forward), torch.randn(6, 4) * 3
    assert_same(model(x), t2e.convert(model, torch.rand(6, 4) / 2 + 0.2, fallback="error")(x))


def test_an_augmented_assignment_is_one_scatter():
    def function(x):
        y = x.clone()
        y[:, 1:3] += 1
        return y

    nodes = assert_converts(function, torch.randn(3, 4)).engines[0].graph.model.graph.node
    assert sum(node.op_type.startswith("Scatter") for node in nodes) == 1


def test_a_write_to_a_constant_happens_once():
    assert_converts(lambda x: x + torch.tensor([[1.0, 2], [3, 4]], device=x.device).T.div_(2), torch.randn(2, 2))


def test_lengths_read_with_int_stay_in_the_graph():
    def forward(self, x, lengths):
        longest = int(lengths.max().item())
        assert isinstance(3, int)
        return x[:, :longest] / float(x.abs().max()), x[:, : max(lengths)]

    model = module(forward)
    calls = [(torch.randn(2, 9), torch.tensor([7, 3])), (torch.randn(3, 14), torch.tensor([4, 12, 9]))]
    fast = t2e.convert(model, samples=calls, fallback="error")
    assert fast.report.exporter == "torchscript (numbers kept)"
    other = torch.randn(2, 11), torch.tensor([2, 5])
    assert_same(model(*other), fast(*other))
    assert "int" not in globals() and math.ceil(1.5) == 2 and int is builtins.int
    assert not hasattr(torch.Tensor, "__round__")


@given(st.integers(2, 7))
def test_rounded_and_bounded_sizes_stay_in_the_graph(hop):
    def forward(self, x):
        n = x.shape[1]
        chunks = [x[:, start : start + n] for start in range(0, n, n)]
        padded = F.pad(chunks[0], (0, math.ceil(n / hop) * hop - n))
        return padded, x.topk(min(12, n)).values, x[:, : int(n / 2)], x[:, round(n / 2.0) :], x[:, math.floor(n / 3) :]

    model = module(forward)
    fast = t2e.convert(model, samples=[torch.randn(2, 9), torch.randn(2, 30)], exporter="torchscript", fallback="error")
    for length in range(9, 31):
        x = torch.randn(2, length)
        assert_same(model(x), fast(x))


def test_a_size_that_float32_would_round_otherwise_is_not_kept():
    """int(100 * 0.29) is 28 in Python, and 29 in float32."""
    model = module(lambda self, x: x[: int(x.shape[0] * 0.29)] + 1)
    with pytest.raises(t2e.VerificationError, match="0.29"):
        t2e.convert(model, samples=[torch.randn(10), torch.randn(110)], exporter="torchscript", fallback="error")


def test_a_random_model_with_constants_is_traced():
    def forward(self, x):
        return x[:, : torch.IntTensor([2])[0]] * 2 + x[:, 2:] * 2 + torch.randn_like(x[:, :2]) * 0

    fast = t2e.convert(module(forward), torch.randn(3, 4), backend="onnxruntime", fallback="error")
    assert fast.report.exporter == "torchscript"


def test_a_random_model_keeps_its_convolutions():
    def forward(self, x):
        torch.rand([])  # As layer drop does, in eval mode too.
        return self.up(self.down(x)[:, None])

    model = module(forward, down=torch.nn.Conv1d(2, 3, 3), up=torch.nn.ConvTranspose2d(1, 2, 2))
    fast = t2e.convert(model, samples=[torch.randn(1, 2, 9), torch.randn(2, 2, 19)], exporter="torchscript", **QUICK)
    x = torch.randn(2, 2, 12)
    assert_same(model(x), fast(x))
