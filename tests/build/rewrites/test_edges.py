"""Operators at their edges. Each model is converted on a tame input, and compared element by element on others."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import torch2engine as t2e

from ...helpers import QUICK, TOLERANCE, assert_graph_converts, assert_same, graph, module

INF, NAN = math.inf, math.nan
both_exporters = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
dynamo_is_slow = pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])


def assert_right(function, example, *inputs, lengths=None, **options):
    """One engine gives `function`'s results. With `lengths`, the last axis varies over that range."""
    model = function if isinstance(function, nn.Module) else module(lambda self, x: function(x))
    example, *inputs = (each if isinstance(each, tuple) else (each,) for each in (example, *inputs))
    if lengths:
        shape = example[0].shape
        options["dynamic_axes"] = {"x": {len(shape) - 1: "n"}}
        options["profiles"] = {"n": (lengths[0], shape[-1], lengths[1])}
    fast = t2e.convert(model, example, fallback="error", verify=False, **options)
    assert len(fast.engines) == 1
    for given in (example, *inputs):
        with torch.no_grad():
            pairs = zip(tree_leaves(fast(*given)), tree_leaves(model(*given)), strict=True)
        for number, (actual, expected) in enumerate(pairs):
            rtol, atol = (TOLERANCE, TOLERANCE / 10) if expected.is_floating_point() else (0, 0)
            where = f"Output {number} for the shape {tuple(given[0].shape)}: {{}}"
            torch.testing.assert_close(actual.cpu(), expected, rtol=rtol, atol=atol, equal_nan=True, msg=where.format)
    return fast


@dynamo_is_slow
def test_large_logits_and_masked_log_probabilities(exporter):
    def function(x):
        labels, classes = (x.flip(1) > 0).float(), torch.tensor([1, -100, 3], device=x.device)
        weight, tame = torch.arange(1.0, 5, device=x.device), x.clamp(-1e4, 1e4)
        return (
            *(F.softplus(x), F.softplus(x, 2), F.logsigmoid(x), F.mish(tame), x.log_softmax(1), x[0].log_softmax(0)),
            *(x.logsumexp(1), x.logsumexp((0, 1), True), x.logcumsumexp(1), x.logaddexp(x.flip(1)), x.logaddexp2(-x)),
            *(torch.special.log_ndtr(x), x.erfc(), torch.special.erfcx(x.abs()), x[0].softmax(0), x[0].argmin()),
            F.binary_cross_entropy_with_logits(tame, labels, reduction="none"),
            F.binary_cross_entropy_with_logits(tame, labels, weight, pos_weight=weight),
            F.multilabel_soft_margin_loss(tame, labels, reduction="none"),
            F.soft_margin_loss(x.clamp(-80, 80), labels * 2 - 1, reduction="none"),
            F.kl_div(tame.log_softmax(1), labels, reduction="batchmean"),
            *(F.cross_entropy(x, classes, weight, reduction=how) for how in ("none", "mean", "sum")),
            *(
                F.cross_entropy(x, classes),
                F.cross_entropy(x[0], classes[0]),
                F.nll_loss(x.T[None], classes[None]),
                F.cosine_similarity(tame * 1e-7, tame),
            ),
            *(F.cross_entropy(tame, classes, label_smoothing=0.1), F.cross_entropy(tame, labels)),
        )

    large = torch.tensor([[17.0, 30, 100, -120], [-200, 300, 5, -17], [1e4, -1e4, 0, 89]])
    masked = torch.tensor([[-INF, -200.0, -300, -INF], [-200, -INF, -INF, -300], [0, -INF, 3, 1]])
    assert_right(function, torch.randn(3, 4), large, masked, exporter=exporter)


@dynamo_is_slow
def test_large_integers_are_exact(exporter):
    def function(x):
        y, shifts = x.flip(1), x % 70 - 3
        return (
            *(x.sum(1), x.sum(), x.sum(0, True), x.cumsum(1), x.prod(0), x.prod(1, True), x.prod(), x.trace()),
            *(x.amax(1), x.amin(0), x.argmax(1), x.maximum(y), x.clamp(min=2**53 + 1), x.abs(), x < y, x == y),
            *(x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // 1000, x % 1000, x**3, x ** (x % 5)),
            *(x & y, x ^ y, x << shifts, x >> shifts, x >> 40, x << 63, x >> 64, x.diagonal(1)),
            torch.tensordot(x, y, ([1], [1])),
        )

    edges = torch.tensor([2**24 + 1, 2**31 + 5, 2**53, 2**53 + 1, 1_700_000_000_000_000_001, 2, 3])
    large = [edges[torch.randint(7, (3, n))] * (torch.randint(2, (3, n)) * 2 - 1) for n in (2, 20)]
    assert_right(function, torch.randint(1, 9, (3, 5)), *large, lengths=(2, 20), exporter=exporter)


@dynamo_is_slow
def test_infinity_and_nan(exporter):
    def function(x):
        y = x.flip(1)
        return (
            *(x.clamp(min=0), x.clamp(max=0), x.amax(1), x.amin(0), x.argmax(1), x.argmin(1), *x.cummax(1), x.sign()),
            *(x.cumprod(1), x.atan2(y), x.hypot(y), x.angle(), x.logit(0.1), F.hardshrink(x), F.softshrink(x)),
            *(x.diagonal(), torch.addmm(x, x.new_ones(4, 2), x.new_ones(2, 4), beta=0), x[3].unique()),
            x.heaviside(y),
            *F.max_pool1d(x[None], 2, return_indices=True),
        )

    extreme = torch.tensor([[INF, 0, 1e25, -INF], [-INF, -INF, 3e24, 0], [1e25, -2, INF, 1e24], [INF, NAN, -INF, NAN]])
    assert_right(function, torch.randn(4, 4), extreme, exporter=exporter)


HOLES = torch.tensor([[1, NAN, 2, 5, 4, 3, 0], [-INF, -INF, -INF, 2, 7, 1, 7], [3, 1, 2, 6, NAN, NAN, INF]])


@dynamo_is_slow
def test_a_hole_in_an_image_stays_in_its_own_windows(exporter):
    def function(x):
        return (
            *(F.max_pool1d(x[None], 2), F.max_pool2d(x[None, None], 2, 1, 1), F.adaptive_avg_pool2d(x[None], (2, 3))),
            *(F.adaptive_max_pool1d(x, 3), *F.adaptive_max_pool2d(x[None], (2, 2), return_indices=True)),
            F.interpolate(x.clamp(-9, 9)[None], size=10, mode="linear"),
        )

    assert_right(function, torch.randn(3, 7), HOLES, HOLES.nan_to_num(7), exporter=exporter)


def test_grid_coordinates_far_outside_the_image():
    def forward(self, x, grid):
        modes = itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border"))
        return [F.grid_sample(x, grid, mode, padding, align_corners=False) for mode, padding in modes]

    x, far = torch.rand(1, 2, 3, 4) + 1, torch.tensor([[[[1e12, 0.3], [-1e25, 0.3], [0.3, 1e25], [1.2, -1.3]]]])
    assert_right(module(forward), (x, torch.rand(1, 1, 4, 2)), (x, far))


@pytest.mark.parametrize("convolutions", [0, 1])
def test_pooling_behind_a_convolution_pays_nothing_for_nan(convolutions):
    model = nn.Sequential(*[nn.Conv1d(3, 2, 1)] * convolutions, nn.MaxPool1d(2))
    fast = t2e.convert(model, torch.randn(1, 3, 8), **QUICK)
    assert ("max_pool_with_nan" in fast.report.rewrites) == (not convolutions)


@pytest.mark.slow
@both_exporters
def test_what_counts_in_losses_distances_and_bags_with_nan(exporter):
    def function(x):
        classes = torch.tensor([0, 4, 1], device=x.device)
        labels = torch.tensor([[0, 3, -1, 2, 0, 0, 0]] * 3, device=x.device)
        return (
            *(F.multi_margin_loss(x, classes, reduction="none"), F.multilabel_margin_loss(x, labels, reduction="none")),
            *(x.lerp(x.flip(0), 0.75), x.lerp(x.flip(0), x.flip(1))),
            *(torch.linalg.vector_norm(each, -2.5, 0) for each in (x, x[None] * 1e24)),
            *(torch.cdist(x, x.flip(1), INF), F.embedding_bag(classes[None] % 3, x, mode="max")),
        )

    assert_right(function, torch.randn(3, 7), HOLES, exporter=exporter)


@pytest.mark.slow
def test_the_mode_of_a_row_with_nan_is_its_commonest_number():
    fast = t2e.convert(module(lambda self, x: x.mode().values), torch.randn(3, 5), fallback="error")
    rows = torch.tensor([[NAN, 2, NAN, 1, 2], [INF, NAN, 3, INF, NAN], [NAN] * 5])
    torch.testing.assert_close(fast(rows).cpu(), torch.tensor([2, INF, NAN]), equal_nan=True)


@dynamo_is_slow
def test_remainders_and_quotients_of_floats(exporter):
    def function(x):
        y = x.flip(0)
        return x % 41, x // 41, x % y, x // y, x.fmod(y), 7 % x, x.div(y, rounding_mode="trunc")

    edges = torch.tensor([41, 82, -123, -3, 0.25, 0, 6.5, INF, -0.5, 7, 1.5, -41])
    assert_right(function, torch.arange(1.0, 13), edges, exporter=exporter)


@dynamo_is_slow
def test_roll_by_more_than_the_length(exporter):
    def function(x):
        return x.roll(5, 1), x.roll((-7, 3), (0, 1)), x.roll(11)

    inputs = [torch.randn(3, n) for n in range(1, 17)]
    fast = assert_right(function, torch.randn(3, 8), *inputs, lengths=(1, 16), exporter=exporter)
    assert "rotation_as_slices" in fast.report.rewrites


@both_exporters
def test_nearest_resize_from_every_size(exporter):
    def function(x):
        targets = [{"size": 224}, {"size": 41}, {"size": x.shape[2] * 3}, {"scale_factor": 41}, {"scale_factor": 1.7}]
        return [F.interpolate(x, mode=mode, **target) for mode in ("nearest", "nearest-exact") for target in targets]

    inputs = [torch.randn(1, 1, n) for n in range(8, 129)]
    assert_right(function, torch.randn(1, 1, 32), *inputs, lengths=(8, 128), exporter=exporter)


def test_nearest_resize_has_the_length_that_doubles_give():
    inputs = [torch.randn(1, 1, n) for n in range(10, 400, 10)]
    assert_right(lambda x: F.interpolate(x, scale_factor=0.7), torch.randn(1, 1, 32), *inputs, lengths=(8, 400))


def test_linear_and_cubic_resize_have_that_length_too():
    def function(x):
        linear = [F.interpolate(x, scale_factor=0.7, mode="linear", align_corners=each) for each in (False, True)]
        return *linear, F.interpolate(x[..., None].expand(-1, -1, -1, 90), scale_factor=0.7, mode="bicubic")

    inputs = [torch.rand(1, 1, n) + 1 for n in range(10, 400, 10)]
    assert_right(function, torch.randn(1, 1, 32), *inputs, lengths=(8, 400))


def test_nearest_resize_of_a_fixed_size_stays_a_resize_only_where_it_is_exact():
    def function(x):
        return F.interpolate(x, scale_factor=2), F.interpolate(x, (78, 28)), F.interpolate(x, (224, 46))

    assert assert_right(function, torch.randn(1, 2, 26, 14)).report.rewrites["nearest_by_gathers"] == 1


@pytest.mark.parametrize("options", [{"exporter": "torchscript"}, {"exporter": "dynamo", "opset": 22}])
def test_pooling_in_ceil_mode_at_every_size(options):
    def function(x):
        windows = [(2, 2, 1), (3, 2, 0), (3, 2, 1), (2, 3, 0)]
        return (
            *(F.max_pool2d(x, *window, ceil_mode=True) for window in windows),
            *(F.avg_pool2d(x, *window, True, counts) for window in windows for counts in (True, False)),
            *(F.max_pool2d(x, 2, 2, 1, 2, True), *F.max_pool2d(x, 2, 2, 1, ceil_mode=True, return_indices=True)),
            *(F.avg_pool2d(x, 3, 2, 1, True, divisor_override=2), F.max_pool1d(x[0], 2, 2, 1, ceil_mode=True)),
        )

    inputs = [torch.randn(1, 2, 5, n) for n in range(4, 14)]
    assert_right(function, torch.randn(1, 2, 5, 8), *inputs, lengths=(4, 13), **options)


def test_pooling_in_ceil_mode_in_an_onnx_file():
    window = "kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1"
    model = graph(
        "g (float[1, 2, 5, n] x) => (float[1, 2, h, w] a, float[1, 2, h, w] b, float[1, 2, h, w] c) "
        f"{{ a = MaxPool<{window}>(x)  b = AveragePool<{window}>(x)  "
        f"c = AveragePool<{window}, count_include_pad=1>(x) }}",
        opset=22,
    )
    feeds = [{"x": torch.randn(1, 2, 5, n).numpy()} for n in (4, 7)]
    assert_graph_converts(model, *feeds, rewrite="ceil_mode_pool")


@dynamo_is_slow
def test_a_transformer_encoder_has_the_values_of_its_fast_path_where_it_is_padded(exporter):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1, nn.LayerNorm(8))
    nn.init.normal_(encoder.norm.bias)
    model = module(lambda self, x, padding: self.encoder(x, src_key_padding_mask=padding), encoder=encoder)
    x, paddings = torch.randn(2, 5, 8), [torch.arange(5) >= torch.tensor(n) for n in ([[5], [3]], [[2], [4]])]
    fast = t2e.convert(model, (x, paddings[0]), fallback="error", exporter=exporter)
    with torch.no_grad():
        for padding in (*paddings, paddings[1].flip(1)):
            assert_same(model(x, padding), fast(x, padding))


def test_indices_from_a_class_or_an_argmax_are_still_guarded():
    def forward(self, x, classes):
        return F.cross_entropy(x, classes), self.table[x[0].argmax()[None]], x.argmax(1)

    x, classes = torch.tensor([[3.0, 2, 1], [0, 1, 2]]), torch.tensor([0, 2])
    fast = t2e.convert(module(forward, table=torch.randn(2)), (x, classes), fallback="error", verify=False)
    for call in ((x, torch.tensor([0, -1])), (x, torch.tensor([0, 3])), (x.flip(1), classes)):
        with pytest.raises(t2e.InputError, match="out of range"):
            fast(*call)


@dynamo_is_slow
def test_linspace_of_a_single_step(exporter):
    def function(x):
        n = (x.shape[-1] + 3) // 4
        grid = torch.linspace(0.5, n - 0.5, n, device=x.device)
        return grid + x[:1], torch.linspace(2, 7, steps=n, dtype=torch.long, device=x.device) + x[:1].long()

    assert_right(function, *(torch.randn(n) for n in (12, 3, 5, 24)), lengths=(2, 24), exporter=exporter)


def test_an_assignment_to_nothing():
    text = """g (float[2, 3] x) => (float[2, 3] y) <int64[0, 1] at = {}, float[0, 3] rows = {}> {
        same = ScatterND(x, at, rows)
        y = Neg(same)
    }"""
    feeds = {"x": torch.randn(2, 3).numpy()}
    assert_graph_converts(graph(text), feeds, rewrite="empty_assignment", simplify=False)
