import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import torch2engine as t2e
from torch2engine._build.rewrites import catalog, full_precision
from torch2engine._export import decomposing

from ...helpers import TOLERANCE, assert_converts, assert_graph_converts, assert_same, graph, module

SIZES = st.integers(1, 12)
DIMS = st.sampled_from([0, 1, -1])


def images():
    return torch.randn(2, 2, 9, 12), torch.randn(3, 2, 20, 7)


@given(SIZES, SIZES, st.sampled_from(["bilinear", "bicubic"]))
@example(5, 9, "bicubic")
def test_antialiased_resize(height, width, mode):
    assert_converts(
        lambda x: F.interpolate(x, (height + 1, width + 1), mode=mode, antialias=True),
        *images(),
        rewrite="antialiased_resize",
    )


@given(SIZES, SIZES)
@example(3, 5)
def test_adaptive_pooling_on_dynamic_sizes(height, width):
    def function(x):
        return (
            F.adaptive_avg_pool2d(x, (height, width)),
            F.adaptive_max_pool2d(x, (width, None)),
            F.adaptive_avg_pool1d(x[0], height),
        )

    assert_converts(function, *images())


@given(st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.booleans())
@example(3, 2, 1, True)
def test_pooling_indices_and_unpooling(kernel, stride, padding, ceil):
    def function(x):
        values, indices = F.max_pool2d(x, kernel, stride, padding, ceil_mode=ceil, return_indices=True)
        return values, indices, F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)

    assert_converts(function, *(x.round() for x in images()), rewrite="max_pool_indices")


@given(st.sampled_from([torch.int32, torch.int64, torch.uint8]), st.integers(0, 7))
@example(torch.int64, 3)
@example(torch.uint8, 5)
def test_bit_operations(dtype, shift):
    calls = [tuple(torch.randint(-(2**31), 2**31, (2, n)).to(dtype)) for n in (5, 40)]
    assert_converts(lambda a, b: (a & b, a | 9, a ^ b, ~a, a & 15, a >> shift, (a & 255) << shift), *calls)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_integers_wrap_around(dtype):
    calls = [torch.randint(-(2**15), 2**15, (n, 6)).to(dtype) for n in (3, 7)]
    assert_converts(
        lambda x: (x + x, (x * 3 - 100).T, x.float().mean(), x > 9, torch.cat([x, x])[1:], x.long()), *calls
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_keeps_its_type_and_gives_zeros_for_a_query_that_sees_nothing(dtype):
    def forward(self, q, kv, seen):
        added = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, -torch.inf)
        options = ({"attn_mask": seen}, {"attn_mask": added, "scale": 0.5}, {"is_causal": True})
        return [F.scaled_dot_product_attention(q, kv, kv, enable_gqa=True, **each) for each in options]

    calls = [
        (torch.randn(2, 4, n, 8, dtype=dtype), torch.randn(2, 2, n, 8, dtype=dtype), torch.ones(n, n).tril(-1) > 0)
        for n in (5, 9)
    ]
    fast = t2e.convert(module(forward), samples=calls, exporter="torchscript", fallback="error", verify=False)
    assert_same(forward(None, *calls[1]), fast(*calls[1]), 1e-2 if dtype == torch.float16 else TOLERANCE)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nn.Conv2d(4, 4, 5, 2, 2, groups=4), [(1, 4, 9, 12), (2, 4, 14, 7)]),
        (nn.Conv2d(4, 4, (3, 2), (1, 3), (0, 1), (2, 1), groups=4, bias=False), [(2, 4, 9, 12)]),
        (nn.Conv1d(4, 4, 3, padding=4, dilation=4, groups=4), [(1, 4, 9), (2, 4, 30)]),
    ],
)
def test_a_depthwise_convolution_without_tf32_is_sums_of_slices(layer, shapes):
    calls = [torch.randn(shape) for shape in shapes]
    fast = t2e.convert(layer, samples=calls, precision="fp32", fallback="error")
    assert "depthwise_as_sums" in fast.report.rewrites
    for x in calls:
        assert_same(layer(x), fast(x), 1e-5)


def test_split_products_compute_the_same(monkeypatch):
    monkeypatch.setattr(catalog, "REWRITES", [full_precision.split_products])
    layers = {
        "plain": nn.Conv1d(4, 4, 3, padding=1),
        "grouped": nn.Conv1d(4, 4, 1, groups=2),
        "up": nn.ConvTranspose1d(4, 6, 2, 2),
    }

    def forward(self, x):
        y = self.up(self.grouped(self.plain(x) + x))
        return self.head(y.mean(2)), y @ y.transpose(1, 2)

    model = module(forward, head=nn.Linear(6, 2), **layers)
    fast = assert_converts(model, torch.randn(2, 4, 5), torch.randn(3, 4, 9))
    assert (fast.report.rewrites["split_products"], fast.report.precision) == (5, "float32")


def test_truth_values():
    calls = [tuple(torch.rand(2, n, 3) > 0.5) for n in (3, 7)]
    assert_converts(lambda a, b: (a == b, a + b, a & ~b | (a ^ b), F.pad(a, (1, 0)), a.any(1), a.tril(), a[b]), *calls)


def test_sampling_follows_the_probabilities():
    chances = torch.tensor([0.0, 0.2, 0.8]).expand(4000, 3)
    model = module(lambda self, p: (p.multinomial(1), torch.bernoulli(p), p.multinomial(2)))
    picks, flips, pairs = t2e.convert(model, chances, fallback="error")(chances)
    assert (picks.min(), picks.float().mean().item()) == (1, pytest.approx(1.8, abs=0.04))
    assert flips.mean(0).tolist() == pytest.approx([0, 0.2, 0.8], abs=0.04)
    assert (pairs.sum(1) == 3).all()


def test_dropout_that_stays_on():
    x = torch.ones(4000)
    result = t2e.convert(module(lambda self, x: F.dropout(x, 0.75, training=True)), x, fallback="error")(x)
    assert (result.unique().tolist(), result.mean().item()) == ([0, 4], pytest.approx(1, abs=0.15))


def test_onnx_multinomial():
    fast = t2e.convert(graph("g (float[1, 3] x) => (int32[1, 4000] y) { y = Multinomial<sample_size=4000>(x) }"))
    picks = fast(np.log([[1e-9, 0.2, 0.8]], dtype=np.float32))
    assert (picks.min(), picks.float().mean().item()) == (1, pytest.approx(1.8, abs=0.04))


def test_onnx_bit_shift():
    model = graph(
        "g (uint8[n] x, uint8[n] s) => (uint8[n] l, uint8[n] r) "
        '{ l = BitShift<direction="LEFT">(x, s)  r = BitShift<direction="RIGHT">(x, s) }'
    )
    assert_graph_converts(model, {"x": np.array([3, 200, 255], np.uint8), "s": np.array([1, 3, 7], np.uint8)})


@given(st.integers(2, 30), DIMS)
def test_scans(length, dim):
    calls = [torch.randn(n, 5).masked_fill(torch.rand(n, 5) < 0.05, 0) for n in (length, length + 4)]
    assert_converts(lambda x: (x.cumprod(dim), *x.cummax(dim), *torch.cummin(x, dim), x.logcumsumexp(dim)), *calls)


@given(st.integers(2, 30), DIMS, st.booleans())
def test_order_statistics(length, dim, keep):
    def function(x):
        return *x.median(dim, keep), x.median(), *x.kthvalue(2, dim, keep), x.quantile(0.3, dim, keep)

    assert_converts(function, torch.randn(length, 5), torch.randn(length + 3, 6))


@given(st.integers(2, 40), st.booleans())
def test_searching(length, right):
    def function(edges, x):
        return torch.searchsorted(edges, x, right=right), torch.bucketize(x, edges[0], right=right)

    assert_converts(
        function,
        *(
            (torch.randint(9, (2, n)).sort().values.float(), torch.randint(-1, 11, (2, 7)).float())
            for n in (length, length + 9)
        ),
    )


@given(st.integers(1, 4))
@example(3)
def test_small_linear_algebra(size):
    def function(a, b):
        square = a @ a.transpose(1, 2) + torch.eye(size)
        return (
            a.inverse(),
            torch.linalg.det(a),
            torch.linalg.solve(a, b),
            torch.linalg.cholesky(square),
            a[0].trace(),
            b[..., 0].diag_embed(),
        )

    assert_converts(
        function,
        *((torch.randn(n, size, size) * 0.5 + 3 * torch.eye(size).flip(0), torch.randn(n, size, 2)) for n in (5, 6)),
    )


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_users_decomposition(monkeypatch, exporter):
    monkeypatch.setattr(decomposing, "_registered", [])

    @t2e.register_decomposition(torch.special.spherical_bessel_j0)
    def sinc(x):
        return x.sin() / x

    assert_converts(torch.special.spherical_bessel_j0, torch.rand(5) + 1, exporter=exporter)


def test_a_users_rewrite(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", [])

    @t2e.register_rewrite("Det")
    def two_by_two(node, ops):
        a, b, c, d = (ops.Gather(ops.Reshape(node.inputs[0], [-1, 4]), index, axis=1) for index in range(4))
        return ops.Sub(ops.Mul(a, d), ops.Mul(b, c))

    model = graph("g (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }")
    assert_graph_converts(model, {"x": torch.randn(3, 2, 2).numpy()}, rewrite="two_by_two")


@given(st.integers(2, 6), st.integers(1, 3))
@example(5, 3)
def test_a_scatters_result_as_several_outputs(rows, copies):
    def function(x):
        y = (x * 2).flatten().scatter(0, torch.arange(2, device=x.device), x[0, :2].sin()).view(x.shape)
        return [y] * (copies + 1), y.flatten()

    assert_converts(function, torch.randn(rows, 6), torch.randn(8, 9), rewrite="copy_of_scatter")
