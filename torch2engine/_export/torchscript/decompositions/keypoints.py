"""Keypoint R-CNN's peaks. torchvision resizes each heatmap to its own box, in a loop whose shapes keep changing."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...decompositions.form import replaces, untraced


def _bicubic_weights(pixels: Tensor, sizes: Tensor, cells: Tensor) -> Tensor:
    """What each of a heatmap's cells adds to each pixel, along one axis: [box, 1, pixel, cell].

    `cells` runs from two before the heatmap's edge to two past it.
    """
    source = (pixels[:, None] + 0.5) * ((cells[-1] - 1) / sizes[:, None, None, None]) - 0.5
    gap = (source - cells).abs().clamp(max=2.0)
    return torch.where(gap < 1, (1.25 * gap - 2.25) * gap * gap + 1, -0.75 * (gap - 1) * (gap - 2) * (gap - 2))


def _best_in_each_column(wide: Tensor, heights: Tensor, cells: Tensor, tallest: Tensor) -> tuple[Tensor, Tensor]:
    """The highest value and its row, for maps that are resized across already. Each step takes eight rows."""
    best = torch.full_like(wide[:, :, 0], -3e38)
    where, start = torch.zeros_like(best), torch.zeros_like(tallest)
    while bool(start < tallest):
        rows = start + torch.arange(8, device=wide.device)
        values = _bicubic_weights(rows, heights, cells).to(wide.dtype) @ wide
        top, row = values.masked_fill(rows[:, None] >= heights[:, None, None, None], -3e38).max(2)
        where = torch.where(top > best, start + row.float(), where)
        best = torch.maximum(best, top)
        start = start + 8
    return best, where


@functools.cache
def _compiled() -> Any:
    with untraced():
        return torch.jit.script(_best_in_each_column)


@replaces("torchvision.models.detection.roi_heads.heatmaps_to_keypoints")
def find_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    extents = (rois[:, 2:] - rois[:, :2]).float().clamp(min=1)
    sizes = extents.ceil()
    largest = torch.cat([sizes, sizes.new_ones(1, 2)]).amax(0)
    down, across = (torch.arange(-2, int(side) + 2, device=maps.device) for side in maps.shape[2:])
    padded = maps.float()[:, :, down.clamp(0, int(maps.shape[2]) - 1)][..., across.clamp(0, int(maps.shape[3]) - 1)]
    columns = torch.arange(largest[0].long(), device=maps.device).float()  # type: ignore[call-overload]
    wide = padded @ _bicubic_weights(columns, sizes[:, 0], across.float()).transpose(2, 3)
    best, rows = _compiled()(wide, sizes[:, 1], down.float(), largest[1])
    best = best.masked_fill(columns >= sizes[:, 0, None, None], -torch.inf)
    scores = best.amax(2, keepdim=True)
    # Of equal peaks, torchvision takes the first in reading order.
    column = rows.masked_fill(best < scores, torch.inf).argmin(2, keepdim=True)
    pixels = torch.cat([column.float(), rows.gather(2, column)], 2)
    points = (pixels + 0.5) * (extents / sizes)[:, None] + rois[:, None, :2]
    return torch.cat([points, torch.ones_like(scores)], 2), scores[..., 0]
