"""The decompositions that only the TorchScript exporter uses."""

from __future__ import annotations

from ...decompositions.form import held_by
from . import fourier

DECOMPOSITIONS = held_by(fourier)
