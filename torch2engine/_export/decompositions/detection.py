"""torchvision's helpers, whose own tracing variants use loops, freeze sizes or round differently."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.graph.ops import EXACT_EXTENTS
from .form import clamped_size, eagerly, example_size, replaces, size_tensor, untraced


@replaces("torchvision.ops.boxes.batched_nms")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Each class is moved to a place of its own, in float32 whatever the boxes' type."""
    corners = torch.cat([boxes.new_zeros(1).float(), boxes.float().reshape(-1)])
    apart = boxes.float() + idxs.float()[:, None] * (corners.max() - corners.min() + 1)
    return torch.ops.torchvision.nms(apart, scores.float(), iou_threshold)


@replaces("torchvision.ops.poolers._setup_scales")
def pooler_scales(features: list[Tensor], image_shapes: Any, canonical_scale: int, canonical_level: int) -> Any:
    """The pooler works its scales out at its first call and keeps them, so they are constants."""
    from torchvision.ops import poolers

    with untraced():
        sizes = [tuple(map(example_size, shape)) for shape in image_shapes]
        levels = [SimpleNamespace(shape=tuple(map(example_size, level.shape[-2:]))) for level in features]
    with eagerly():
        return poolers._setup_scales(levels, sizes, canonical_scale, canonical_level)


@replaces("torchvision.ops.poolers._multiscale_roi_align")
def multiscale_roi_align(
    x_filtered: list[Tensor], boxes: list[Tensor], output_size: Any, sampling_ratio: int, scales: Any, mapper: Any
) -> Any:
    """Sorting the boxes by level would make the GPU wait for each level's count. So each level pools every box.

    Those of other levels are moved off the image, where they take no more samples than a box of one pixel.
    """
    from torchvision.ops import poolers

    if len(x_filtered) == 1:
        return NotImplemented
    rois, levels = poolers._convert_to_roi_format(boxes), mapper(boxes)[:, None]
    result = None
    for level, (features, scale) in enumerate(zip(x_filtered, scales, strict=True)):
        moved = torch.cat([rois[:, :1], rois[:, 1:].masked_fill(levels != level, -4 / scale)], 1)
        pooled = torch.ops.torchvision.roi_align(features, moved, scale, *output_size, sampling_ratio, False)
        result = pooled if result is None else torch.where((levels == level)[..., None, None], pooled, result)
    return result


def _power_of_two_up_to(value: Tensor) -> Tensor:
    powers = 2 ** torch.arange(30)
    return torch.where(powers <= value.unsqueeze(-1), powers, 1).max(-1).values


def scaled_size(size: Tensor, target: Tensor, side: Tensor) -> Tensor:
    """`math.floor(size * (target / side))` as Python's doubles give it, in integers, since TensorRT has no float64.

    The exact product is rounded down, except that a whole number can come out just short of itself: when the
    quotient was rounded down by enough to move the product more than half a unit in its last place.
    """
    whole = size * target // side
    scale = _power_of_two_up_to(target * 2**14 // side)  # 2**14 times the power of two below the quotient.
    dropped = (target * (2**30 // scale) % side) * (2**18 % side) % side * (2**18 % side) % side
    is_short = (2 * dropped < side) & (2 * size * dropped * scale > side * _power_of_two_up_to(whole - 1) * 2**14)
    return whole - (is_short & (size * target % side == 0)).long()


@replaces("torchvision.models.detection.transform._resize_image_and_masks")
def resize_image(
    image: Tensor, self_min_size: int, self_max_size: int, target: Any = None, fixed_size: Any = None
) -> Any:
    """torchvision's traced variant scales in float32, and so is a pixel off at some image sizes."""
    if target is not None or fixed_size is not None:
        return NotImplemented
    height, width = map(size_tensor, image.shape[-2:])
    short, long = torch.minimum(height, width), torch.maximum(height, width)
    by_short = self_min_size * long <= self_max_size * short
    wanted = torch.where(by_short, torch.tensor(self_min_size), torch.tensor(self_max_size))
    size = [scaled_size(side, wanted, torch.where(by_short, short, long)) for side in (height, width)]
    # TensorRT bounds a quotient by its parts alone. It would reserve memory for that, or overflow and not build.
    size = [clamped_size(side, 1, self_max_size) for side in size]
    return F.interpolate(image[None], size, mode="bilinear", align_corners=False)[0], None


@replaces("torchvision.models.detection.roi_heads.paste_masks_in_image")
def paste_masks(masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Tensor:
    """Resizing a mask into its box is a matmul with one matrix for the rows and one for the columns."""
    side = int(masks.shape[-1]) + 2 * padding
    centres, halves = (
        (boxes[:, 2:] + boxes[:, :2]) * 0.5,
        (boxes[:, 2:] - boxes[:, :2]) * 0.5 * (side / (side - 2 * padding)),
    )
    first, last = (centres - halves).long(), (centres + halves).long()
    cells = torch.arange(side, device=masks.device)
    matrices = []
    for axis, size in zip((1, 0), img_shape, strict=True):
        start, end = first[:, axis, None, None], last[:, axis, None, None]
        pixels = torch.arange(size, device=masks.device)[:, None]
        source = (((pixels - start).float() + 0.5) * (side / (end - start + 1).clamp(min=1).float()) - 0.5).clamp(
            0, side - 1
        )
        matrices.append(((1 - (source - cells).abs()).relu() * ((pixels >= start) & (pixels <= end))).to(masks.dtype))
    return (matrices[0] @ F.pad(masks[:, 0], (padding,) * 4) @ matrices[1].transpose(1, 2))[:, None]


def _pooled_by_position(input: Tensor, images: Tensor, edges: list[Tensor], ratio: int) -> tuple[Tensor, None]:
    """Each bin is a box of its own, in an image of just its channels. `edges` broadcast to [box, row, column]."""
    boxes = torch.stack(torch.broadcast_tensors(*edges), -1)
    rows, columns = boxes.shape[1:3]
    planes = input.unflatten(1, (-1, rows * columns)).transpose(1, 2).flatten(0, 1)
    numbers = images[:, None] * (rows * columns) + torch.arange(rows * columns, device=input.device)
    rois = torch.cat([numbers.reshape(-1, 1), boxes.reshape(-1, 4)], 1)
    pooled = torch.ops.torchvision.roi_align(planes, rois, 1.0, 1, 1, ratio, True)
    return pooled.reshape(-1, rows, columns, planes.shape[1]).permute(0, 3, 1, 2), None


def _bin_edges(start: Tensor, extent: Tensor, bins: int) -> Tensor:
    return start[:, None] + torch.arange(bins + 1, device=start.device) * (extent / bins)[:, None]


@replaces("torchvision::ps_roi_align")
def position_sensitive_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int) -> Any:
    left, top, right, bottom = (rois[:, 1:] * scale).unbind(1)
    down, across = _bin_edges(top, bottom - top, height)[:, :, None], _bin_edges(left, right - left, width)[:, None]
    return _pooled_by_position(input, rois[:, 0], [across[..., :-1], down[:, :-1], across[..., 1:], down[:, 1:]], ratio)


def _bin_size(pixels: Tensor, bins: int) -> Tensor:
    """As in the rewrite of RoiPool, only a table of quotients is exact to the last bit."""
    with eagerly():
        table = torch.arange(EXACT_EXTENTS) / bins
    table = table.to(pixels.device, pixels.dtype)
    return torch.where(pixels < EXACT_EXTENTS, table[pixels.clamp(max=EXACT_EXTENTS - 1).long()], pixels / bins)


@replaces("torchvision::ps_roi_pool")
def position_sensitive_pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> Any:
    """In a box of whole pixels, RoiAlign samples each pixel once."""
    scaled = rois[:, 1:] * scale
    left, top, right, bottom = (scaled.sign() * (scaled.abs() + 0.5).floor()).unbind(1)
    spans = []
    for start, end, bins, size in ((top, bottom, height, input.shape[2]), (left, right, width, input.shape[3])):
        edges = torch.arange(bins + 1, device=start.device) * _bin_size((end - start).clamp(min=1), bins)[:, None]
        whole = edges[:, :-1].floor(), edges[:, 1:].ceil()
        spans.append([(each + start[:, None]).clamp(min=0).clamp(max=size - 1) for each in whole])
    (above, below), (before, after) = spans
    sides = [before[:, None], above[:, :, None], after[:, None], below[:, :, None]]
    return _pooled_by_position(input, rois[:, 0], sides, -1)
