import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

import torch2engine as t2e

from ...helpers import assert_converts, assert_graph_converts, assert_same, boxes, graph, module

SHAPES = st.lists(st.integers(2, 6), min_size=1, max_size=3).map(tuple)


@given(SHAPES)
def test_nonzero(shape):
    larger = tuple(size + 2 for size in shape)
    assert_converts(
        torch.nonzero, torch.randn(shape).relu(), torch.zeros(larger), torch.ones(shape), torch.rand(larger).round()
    )


@given(SHAPES)
def test_boolean_indexing_and_assignment_at_static_shapes(shape):
    def function(x):
        result = x.clone()
        result[x < 0] = x[x < 0] * 3
        return result, x[x > 0.5]

    assert_converts(function, torch.randn(shape), torch.rand(shape), -torch.rand(shape))


def test_selections_within_a_selection():
    def function(x):
        kept = x[x > 0][:30]
        return kept, (kept > 0.5).nonzero(), (kept <= 0.5).nonzero(), (kept > 100).nonzero(), (kept > 0).nonzero()

    assert_converts(function, torch.randn(200), torch.randn(40))


def test_compress():
    model = graph("g (float[n, 2] x, bool[n] keep) => (float[k, 2] y) { y = Compress<axis=0>(x, keep) }")
    assert_graph_converts(model, *({"x": torch.randn(n, 2).numpy(), "keep": np.arange(n) % 3 > 0} for n in (4, 9)))


@given(st.integers(2, 300), st.sampled_from([0.1, 0.5, 0.7]))
def test_nms_keeps_torchvisions_boxes(count, threshold):
    calls = [(boxes(n), torch.rand(n)) for n in (count, count + 50)]
    chain = torch.arange(40.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 10, 10])
    assert_converts(lambda b, s: torchvision.ops.nms(b, s, threshold), *calls, (chain, torch.linspace(1, 0, 40)))


@given(st.integers(20, 200), st.integers(1, 5))
def test_batched_nms_after_a_filter(count, classes):
    def function(found, scores, labels):
        good = scores > 0.5
        return torchvision.ops.batched_nms(found[good], scores[good], labels[good], 0.4)

    calls = [
        (boxes(n), torch.rand(n) * top, torch.randint(classes, (n,)))
        for n, top in [(count, 1), (count + 7, 1), (9, 0.4)]
    ]
    assert_converts(function, *calls)


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 30), st.booleans())
def test_onnx_nms_over_images_and_classes(images, classes, most, centred):
    model = graph(f"""g (float[{images}, n, 4] b, float[{images}, {classes}, n] s) => (int64[k, 3] y)
        <int64[1] most = {{{most}}}, float[1] overlap = {{0.3}}, float[1] least = {{0.4}}>
        {{ y = NonMaxSuppression<center_point_box={int(centred)}>(b, s, most, overlap, least) }}""")
    feeds = [
        {"b": boxes(images * n).view(images, n, 4).numpy(), "s": torch.rand(images, classes, n).numpy()}
        for n in (20, 50)
    ]
    assert_graph_converts(model, *feeds)


def test_more_than_max_items_is_an_error():
    fast = assert_converts(lambda x: torch.unique(x[x > 0]), torch.arange(-20, 10), max_items=12)
    with pytest.raises(t2e.InputError, match="max_items=12"):
        fast(torch.arange(30))


@given(st.integers(2, 60), st.integers(1, 20), st.sampled_from([None, 0]))
def test_unique(count, kinds, dim):
    calls = [torch.randint(-kinds, kinds, (n, 2)) for n in (count, count + 9)]
    assert_converts(
        lambda x: torch.unique(x, return_inverse=True, return_counts=True, dim=dim), *calls, rewrite="unique"
    )


@given(st.integers(2, 12), st.integers(1, 6), st.sampled_from([0, 1, -1]))
def test_repeat_interleave(count, most, dim):
    calls = [(torch.randn(n, n), torch.randint(most + 1, (n,))) for n in (count, count + 3)]
    assert_converts(lambda x, repeats: (x.repeat_interleave(repeats, dim), x.repeat_interleave(most, dim)), *calls)


def test_a_range_that_data_ends_is_bounded():
    fast = assert_converts(
        lambda x: torch.arange(x.sum().ceil().long()), torch.ones(3), torch.ones(3) * 9, max_items=40
    )
    assert_same(torch.arange(39), fast(torch.ones(3) * 13))
    with pytest.raises(t2e.InputError, match="max_items=40"):
        fast(torch.ones(3) * 14)


@given(st.integers(3841, 9000), st.booleans(), st.sampled_from([torch.float32, torch.int32]))
def test_top_k_above_3840(k, largest, dtype):
    calls = [torch.randperm(2 * n).view(2, n).to(dtype) for n in (k, k + 500)]
    assert_converts(lambda x: tuple(x.topk(k, largest=largest)), *calls, rewrite="large_top_k")


def test_sort_on_an_axis_that_grows_past_3840():
    long = torch.randperm(8000).float()
    long[5] = -torch.inf
    assert_converts(lambda x: tuple(x.sort(descending=True)), torch.randperm(10).float(), long, rewrite="large_top_k")


@pytest.mark.parametrize("width", [33, 44, 64])
def test_a_small_float16_bias_that_decides_a_size(width):
    def forward(self, x):
        scores = self.layer(x.relu())
        return scores, (scores.exp().sum(1) > 0).nonzero()

    model, x = module(forward, layer=torch.nn.Linear(1024, width)), torch.randn(1000, 1024)
    fast = t2e.convert(model, x, precision="fp16", verify=False, fallback="error")
    assert fast.report.reduced_share == 1
    assert_same(model(x), fast(x), 5e-3)


@given(st.integers(5, 40))
def test_reductions_of_a_selection(rows):
    def function(x):
        y = x[x[:, 0] > 0]
        return (y - y.mean()) / (y.max() - y.min())

    assert_converts(function, *(torch.randn(n, 3) + 1 for n in (rows, rows + 4)), rewrite="stored_reduction")


def test_more_updates_than_a_constant_has_places():
    assert_converts(lambda x: (x > 0).nonzero_static(size=2), torch.randn(5, 5), rewrite="scatter_of_many")
