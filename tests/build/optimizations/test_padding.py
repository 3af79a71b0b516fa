"""Padding never shows in a result: whatever follows a filter agrees with PyTorch for few, many, all and no rows."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch2engine as t2e
from torch2engine._core.graph.analysis import Source, dependences

from ...helpers import assert_converts, assert_same, boxes, module

ROWS = st.integers(6, 40)


def tables(rows, dynamic, shares=(0.5, 0.2, 1, 0)):
    """In each, that share of the rows starts with a positive number."""
    for number, share in enumerate(shares):
        x = torch.randn(rows + number * dynamic, 4)
        x[:, 0] = x[:, 0].abs() * torch.where(torch.randperm(len(x)) < math.ceil(share * len(x)), 1, -1)
        yield x


def kept(x):
    return x[x[:, 0] > 0]


def assert_padded(function, *calls, rewrite="padded_rows", **options):
    fast = assert_converts(function, *calls, rewrite=rewrite, **options)
    assert not any("no optimization passes" in note for note in fast.report.notes)
    return fast


@pytest.mark.parametrize("dynamic", [False, True])
@given(ROWS)
def test_work_on_each_row(dynamic, rows):
    def forward(self, x):
        y = kept(x)
        picture = self.conv(y.reshape(-1, 1, 2, 2)).flatten(1)
        return self.layer(y).softmax(1), picture, y[:, :2] / y[:, :1], y.argmax(1), y.t(), y.reshape(-1), y.sum(1)

    assert_padded(module(forward, layer=nn.Linear(4, 3), conv=nn.Conv2d(1, 2, 2)), *tables(rows, dynamic))


@pytest.mark.parametrize("dynamic", [False, True])
@given(ROWS)
def test_work_across_rows_sees_no_padding(dynamic, rows):
    def function(x):
        y = kept(x)
        reduced = y.sum(0), y.amax(0), y.min(), (y * 5).long().max(), y.mean(0), y.t() @ y
        return *reduced, y.softmax(0), y.cumsum(0), y.flip(0), y[-1], y[1:], y[::2], F.pad(y, (0, 0, 1, 1))

    assert_padded(function, *tables(rows, dynamic, (0.5, 0.3, 1)))


@pytest.mark.parametrize("dynamic", [False, True])
@given(ROWS, st.integers(1, 12))
def test_joining_and_cutting(dynamic, rows, most):
    def function(x):
        a, b = kept(x), kept(x.flip(1))[:most]
        joined = torch.cat([a, x[:2], b])
        return joined, kept(joined * -1)[:most], *(torch.cat([a, b]) * 2).split([a.shape[0], b.shape[0]])

    assert_padded(function, *tables(rows, dynamic))


@pytest.mark.parametrize("dynamic", [False, True])
@given(ROWS)
def test_shapes_made_from_a_count(dynamic, rows):
    def function(x):
        y = kept(x)
        n = y.shape[0]
        numbers = torch.arange(n, device=x.device)
        tiled = torch.arange(4, device=x.device).view(1, -1).expand_as(y)
        return y[-1 - numbers], torch.ones_like(y[:, 0]) * n, tiled.reshape(-1), y.view(n * 2, 2), y[:, None] - y

    assert_padded(function, *tables(rows, dynamic))


@pytest.mark.parametrize("dynamic", [False, True])
@given(ROWS, st.integers(1, 9), st.booleans())
def test_padding_ranks_behind_an_infinite_score(dynamic, rows, most, largest):
    def function(x):
        y = kept(x)
        scores = y[:, 1].masked_fill(y[:, 1] == x[0, 1], -math.inf if largest else math.inf)
        best = scores.topk(min(most, scores.shape[0]), largest=largest)
        return best.values, y[best.indices]

    assert_padded(function, *tables(rows, dynamic, (1, 0.5, 0.2)))


@given(st.integers(8200, 30_000), st.integers(1, 3))
def test_long_masks(length, rows):
    calls = [torch.rand(rows, length + 1024 * n) < share for n, share in enumerate((0.3, 1, 0))]
    assert_padded(torch.nonzero, *calls)


@pytest.mark.slow
@pytest.mark.parametrize("images", [1, 2])
@given(st.integers(20, 150), st.integers(3, 30))
def test_a_second_stage_behind_nms(images, count, most):
    def forward(self, features, found, scores):
        proposals = []
        for n in range(images):
            good = scores[n] > 0.5
            proposals.append(found[n][good][torchvision.ops.nms(found[n][good], scores[n][good], 0.4)[:most]])
        logits = self.head(torchvision.ops.roi_align(features, proposals, 2, 0.25, 2).flatten(1))
        return proposals, logits.split([each.shape[0] for each in proposals])

    calls = [
        (torch.randn(images, 3, 12, 12), boxes(images * count).view(images, count, 4), torch.rand(images, count) * top)
        for top in (1, torch.tensor([[0.4], [1]])[:images], 0.4)
    ]
    assert_padded(module(forward, head=nn.Linear(12, 2)), *calls)


def test_only_the_result_waits_for_its_size():
    model = module(lambda self, x: self.layer(kept(self.layer(kept(x))))[:5], layer=nn.Linear(4, 4))
    fast = assert_padded(model, *tables(30, False))
    graph = fast.engines[0].graph
    found = dependences(graph.edit().graph, graph.weights).items()
    waiting = [value.producer().op_type for value, needs in found if needs.shape > Source.INPUT_SHAPES]
    assert waiting == ["Slice", "Gather"]


def test_max_items_counts_real_rows_only():
    def function(found, scores):
        return torchvision.ops.nms(found[scores > 0.5], scores[scores > 0.5], 0.5)

    found = boxes(60)
    fast = assert_padded(function, (found, torch.linspace(0, 0.6, 60)), max_items=20)
    assert_same(function(found, torch.linspace(0, 0.7, 60)), fast(found, torch.linspace(0, 0.7, 60)))
    with pytest.raises(t2e.InputError, match="max_items=20"):
        fast(found, torch.linspace(0, 1, 60))


@given(st.integers(2, 4), st.integers(1, 3), st.sampled_from([0, 1, 2, 3]), st.integers(1, 2))
def test_each_box_is_pooled_from_its_own_level(levels, bins, ratio, images):
    def forward(self, x, found):
        features = {str(n): F.avg_pool2d(x, 2**n) + n for n in range(levels)}
        return self.pool(features, [each[each[:, 0] > 10] for each in found.unbind()], [(256, 320)] * images)

    pool = torchvision.ops.MultiScaleRoIAlign([str(n) for n in range(levels)], bins, ratio, canonical_scale=96)
    calls = [
        (
            torch.randn(images, 3, 64, 80),
            torch.cat([boxes(images * n, side) for side in (30, 90, 250)]).view(images, -1, 4),
        )
        for n in (4, 7)
    ]
    assert_padded(module(forward, pool=pool), *calls, rewrite="levels_in_one_gather")
