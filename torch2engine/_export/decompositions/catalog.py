"""The decompositions that both exporters use."""

from __future__ import annotations

from . import (
    attention,
    complex_numbers,
    corrections,
    counting,
    detection,
    elementwise,
    embeddings,
    fourier,
    images,
    indexing,
    layers,
    matrices,
    rearranging,
    scans,
    special,
    windows,
)
from .form import held_by

DECOMPOSITIONS = held_by(
    *(attention, complex_numbers, corrections, counting, detection, elementwise, embeddings, fourier, images, indexing),
    *(layers, matrices, rearranging, scans, special, windows),
)
