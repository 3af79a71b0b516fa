"""Every decomposition: those that these modules hold, alone or in a list."""

from __future__ import annotations

from . import (
    complex_numbers,
    corrections,
    counting,
    detection,
    elementwise,
    embeddings,
    fourier,
    images,
    indexing,
    keypoints,
    layers,
    matrices,
    rearranging,
    scans,
    special,
    tracer_gaps,
    windows,
)
from .form import Decomposition

_MODULES = (
    *(complex_numbers, corrections, counting, detection, elementwise, embeddings, fourier, images, indexing),
    *(keypoints, layers, matrices, rearranging, scans, special, tracer_gaps, windows),
)
DECOMPOSITIONS: list[Decomposition] = [
    each
    for module in _MODULES
    for value in vars(module).values()
    for each in (value if isinstance(value, list) else [value])
    if isinstance(each, Decomposition)
]
