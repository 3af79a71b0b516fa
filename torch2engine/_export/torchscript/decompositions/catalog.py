"""The decompositions that only the TorchScript exporter uses."""

from __future__ import annotations

from ...decompositions.form import held_by
from . import corrections, elementwise, fourier, images, indexing, keypoints, layers, rearranging, tracer_gaps

DECOMPOSITIONS = held_by(
    corrections, elementwise, fourier, images, indexing, keypoints, layers, rearranging, tracer_gaps
)
