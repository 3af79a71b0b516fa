import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import example, given
from hypothesis import strategies as st
from torchvision.models.detection import roi_heads, transform

import torch2engine as t2e
from torch2engine._export.decompositions.detection import scaled_size

from ...helpers import assert_converts, assert_graph_converts, assert_same, graph, module


def boxes(count, reach=40):
    corners = torch.rand(count, 2) * reach - reach / 8
    return torch.cat([corners, corners + torch.rand(count, 2) * reach / 2], 1)


@given(st.integers(1, 4), st.integers(1, 3), st.sampled_from([-1, 1, 2, 3]), st.booleans())
@example(3, 2, -1, True)
@example(2, 2, 2, False)
def test_roi_align(height, width, ratio, aligned):
    calls = [(torch.randn(2, 3, n + 6, 14), torch.cat([torch.randint(2, (n, 1)), boxes(n)], 1)) for n in (4, 9)]
    assert_converts(lambda x, rois: torchvision.ops.roi_align(x, rois, (height, width), 0.5, ratio, aligned), *calls)


def test_multi_scale_roi_align():
    pool = torchvision.ops.MultiScaleRoIAlign(["a", "b"], 3, 2, canonical_scale=32, canonical_level=3)
    model = module(lambda self, a, b, found: self.pool({"a": a, "b": b}, [found], [(128, 128)]), pool=pool)
    assert_converts(model, *((torch.randn(1, 2, 32, 32), torch.randn(1, 2, 16, 16), boxes(n, 128)) for n in (12, 30)))


@given(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2), st.booleans(), st.booleans())
@example(3, 2, 1, 2, True, True)
def test_deformable_convolution(kernel, stride, padding, dilation, grouped, masked):
    conv = torchvision.ops.DeformConv2d(4, 6, (kernel, 2), stride, padding, dilation, groups=1 + grouped)
    taps = kernel * 2 * (1 + grouped)
    side = torch.nn.Conv2d(4, 3 * taps, (kernel, 2), stride, padding, dilation)

    def forward(self, x):
        fields = self.side(x) * 3
        return self.conv(x, fields[:, taps:], fields[:, :taps].sigmoid() if masked else None)

    assert_converts(module(forward, conv=conv, side=side), torch.randn(2, 4, 7, 8), torch.randn(3, 4, 9, 6))


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@given(st.integers(2, 20), st.sampled_from([0, 1]), st.booleans())
def test_scatter_reduce(reduce, count, dim, include_self):
    calls = [(torch.randn(4, 4), torch.randint(4, (n, 3)), torch.randn(n, 3)) for n in (count, count + 5)]
    calls = [tuple(tensor.transpose(0, dim) for tensor in call) for call in calls]
    assert_converts(lambda x, i, v: x.scatter_reduce(dim, i, v, reduce, include_self=include_self), *calls)


def test_accumulation_at_repeated_indices():
    def function(x, index, values):
        return (
            x.index_add(0, index, values),
            x.clone().index_put_((index,), values, accumulate=True),
            index.bincount(minlength=2),
        )

    assert_converts(function, *((torch.randn(4, 3), torch.randint(4, (n,)), torch.randn(n, 3)) for n in (6, 15)))


def test_onnx_scatter_nd_with_a_reduction():
    model = graph(
        "g (float[3, 4, 2] x, int64[n, 2] i, float[n, 2] u) => (float[3, 4, 2] y) "
        '{ y = ScatterND<reduction="add">(x, i, u) }'
    )
    tensors = ((torch.randn(3, 4, 2), torch.randint(-2, 3, (n, 2)), torch.randn(n, 2)) for n in (5, 40))
    assert_graph_converts(model, *({name: t.numpy() for name, t in zip("xiu", call, strict=True)} for call in tensors))


@given(st.sampled_from([2, 3]), st.integers(2, 5), st.booleans())
def test_affine_grid(rank, size, corners):
    calls = [(torch.randn(n, rank, rank + 1), torch.zeros(n, 1, *range(size + n, size + n + rank))) for n in (2, 3)]
    assert_converts(lambda theta, x: F.affine_grid(theta, x.shape, corners), *calls, rewrite="affine_grid")


def test_pasted_masks():
    calls = [(torch.rand(n, 1, 6, 6), boxes(n).clamp(0, 30), torch.zeros(30 + n, 35)) for n in (3, 7)]
    assert_converts(lambda masks, found, image: roi_heads.paste_masks_in_image(masks, found, image.shape), *calls)


@pytest.mark.parametrize("target", [128, 320, 640, 800, 1024, 1333])
def test_scaled_sizes_are_exactly_pythons(target):
    pairs = [(size, side) for side in range(1, 6000) for size in (side, 2 * side, side * 3 // 4 + 1, side * 4 // 3)]
    sizes, sides = torch.tensor(pairs).T
    assert scaled_size(sizes, torch.tensor(target), sides).tolist() == [
        math.floor(size * (target / side)) for size, side in pairs
    ]


def test_the_resize_in_torchvisions_detectors_gives_their_sizes():
    """Python's doubles make 49 * (64 / 49) come out below 64."""
    images = [torch.rand(3, *size) for size in [(40, 50), (49, 60), (30, 90)]]
    assert_converts(lambda image: transform._resize_image_and_masks(image, 64, 100)[0], *images)


def test_the_resize_in_torchvisions_detectors_takes_a_wide_range_of_sizes():
    model = module(lambda self, image: transform._resize_image_and_masks(image, 80, 133)[0].relu())
    axes, profile = {"image": {1: "h", 2: "w"}}, {"h": (8, 41, 2000), "w": (8, 65, 2000)}
    fast = assert_converts(model, torch.rand(3, 41, 65), dynamic_axes=axes, profiles=profile)
    image = torch.rand(3, 900, 300)
    assert_same(model(image), fast(image))


@pytest.mark.slow
def test_a_full_size_detector_is_one_engine_for_sides_of_200_to_1400():
    """With loose bounds on the resized image, those on its anchors overflow."""
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=3).eval()
    axes, profile = {"images.0": {1: "h", 2: "w"}}, {"h": (200, 417, 1400), "w": (200, 650, 1400)}
    options = {"dynamic_axes": axes, "profiles": profile, "fallback": "error", "verify": False}
    fast = t2e.convert(model, [torch.rand(3, 417, 650)], **options)
    assert (len(fast.engines), fast.report.profiles[0]["h"]) == (1, profile["h"])


def regions(channels):
    return [(torch.randn(2, channels, n + 6, 14), torch.cat([torch.randint(2, (n, 1)), boxes(n)], 1)) for n in (4, 9)]


@given(st.integers(1, 4), st.integers(1, 3))
@example(3, 2)
def test_roi_pool(height, width):
    assert_converts(
        lambda x, rois: torchvision.ops.roi_pool(x, rois, (height, width), 0.5), *regions(3), rewrite="roi_pool"
    )


@pytest.mark.slow
@pytest.mark.parametrize("bins", [3, 7])
def test_boxes_of_every_whole_size(bins):
    def function(x, rois):
        pools = (torchvision.ops.roi_align, torchvision.ops.roi_pool, torchvision.ops.ps_roi_pool)
        return [pool(x, rois, (bins, bins)) for pool in pools]

    rois = torch.arange(1.0, 64)[:, None] * torch.tensor([0, 0, 0, 1, 1])
    assert_converts(function, (torch.randn(1, bins * bins, 66, 66), rois))


def test_roi_pool_refuses_a_bin_past_its_limit():
    x, rois = torch.randn(1, 1, 40, 40), torch.tensor([[0.0, 0, 0, 9, 9]])
    fast = assert_converts(lambda x, rois: torchvision.ops.roi_pool(x, rois, 1), (x, rois))
    with pytest.raises(t2e.InputError, match="more than 32 samples"):
        fast(x, rois * 4)


@pytest.mark.slow
@given(st.integers(1, 3), st.sampled_from([-1, 2]))
@example(3, -1)
def test_position_sensitive_pooling(bins, ratio):
    def function(x, rois):
        return torchvision.ops.ps_roi_align(x, rois, bins, 0.5, ratio), torchvision.ops.ps_roi_pool(x, rois, bins, 0.5)

    assert_converts(function, *regions(2 * bins * bins))


@given(st.integers(1, 4), st.integers(4, 9), st.integers(10, 90))
def test_keypoints(count, side, reach):
    calls = [(torch.randn(n, count, side, side), boxes(n, reach)) for n in (3, 7)]
    fast = assert_converts(lambda maps, found: roi_heads.heatmaps_to_keypoints(maps, found), *calls)
    assert "Loop" in fast.engines[0].graph.operators


@given(st.integers(2, 3), st.integers(1, 3), st.integers(0, 1), st.integers(2, 3))
def test_dilated_max_pooling(kernel, stride, padding, dilation):
    calls = torch.randn(2, 2, 9, 12) - 3, torch.randn(3, 2, 20, 7)
    assert_converts(lambda x: F.max_pool2d(x, kernel, stride, padding, dilation), *calls, rewrite="dilated_max_pool")


@given(st.integers(1, 12), st.sampled_from([0.5, 1.5, 3]))
def test_other_ways_to_resize_and_pool(size, factor):
    def function(x):
        given = ({"size": (size, 5)}, {"scale_factor": factor})
        resized = [F.interpolate(x, mode=mode, **each) for mode in ("area", "nearest-exact") for each in given]
        return resized, F.avg_pool2d(x, 3, 2, 1, divisor_override=size)

    assert_converts(function, torch.randn(2, 2, 9, 12), torch.randn(3, 2, 20, 7))


def test_a_convolution_with_a_computed_kernel():
    def function(x, template):
        return F.conv2d(x, template.expand(x.shape[1], 1, *template.shape), groups=x.shape[1])

    assert_converts(function, *((torch.randn(n, 3, 9, 4 * n), torch.randn(3, 2)) for n in (2, 3)))


@given(st.integers(-2, 2))
def test_onnx_eye_like(offset):
    model = graph(f"g (float[n, m] x) => (float[n, m] y) {{ eye = EyeLike<k={offset}>(x)  y = Add(x, eye) }}")
    feeds = ({"x": torch.randn(shape).numpy()} for shape in [(3, 5), (6, 4)])
    assert_graph_converts(model, *feeds, rewrite="identity_matrix")
