"""The decompositions that both exporters use."""

from __future__ import annotations

from . import (
    argument_forms,
    attention,
    complex_numbers,
    corrections,
    counting,
    detection,
    division,
    elementwise,
    embeddings,
    experts,
    fake_quantization,
    fourier,
    images,
    indexing,
    layers,
    losses,
    matrices,
    negative_indices,
    pooling,
    rearranging,
    scans,
    sparse,
    special,
    windows,
)
from .form import held_by

DECOMPOSITIONS = held_by(
    *(argument_forms, negative_indices, division, experts, losses, pooling),
    *(attention, complex_numbers, corrections, counting, detection, elementwise, embeddings, fourier, images, indexing),
    *(layers, matrices, rearranging, scans, special, windows),
    *(fake_quantization, sparse),
)
