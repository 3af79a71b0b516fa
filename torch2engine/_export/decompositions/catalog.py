"""The decompositions that both exporters use."""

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
from .form import held_by

DECOMPOSITIONS = held_by(
    *(complex_numbers, corrections, counting, detection, elementwise, embeddings, fourier, images, indexing),
    *(keypoints, layers, matrices, rearranging, scans, special, tracer_gaps, windows),
)
