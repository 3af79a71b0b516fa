"""Every optimization. Of those that match a node, the first is used."""

from __future__ import annotations

from collections.abc import Sequence

from ..._core.gpu.tensorrt import TensorRTVariant
from ..rewrites.form import Rewrite
from . import convolutions, projections, pyramids, ranking, reductions, rows, scatters, transformers, varying_length
from .padding.rules import padded_rows

# These save work in any type.
ANY_TYPE: list[Rewrite] = [
    padded_rows,
    convolutions.folded_stem,
    convolutions.patches_as_matmul,
    convolutions.single_pixel_as_matmul,
    pyramids.levels_in_one_gather,
    ranking.top_k_in_parts,
    rows.needless_transposes,
    rows.only_used_rows,
    rows.row_factor_after_matmul,
    rows.transpose_after_matmul,
    scatters.scatter_of_rows,
]
# These avoid slow 16-bit kernels that TensorRT-RTX would choose.
HALF_TYPES: list[Rewrite] = [
    convolutions.data_dependent_conv_as_matmul,
    varying_length.any_length_matmul,
    varying_length.waveform_matmul,
    convolutions.dilation_as_rows,
    convolutions.matmul_before_shifts,
    convolutions.polyphase_upsampling,
    convolutions.unrolled_window,
    convolutions.window_in_parts,
    projections.fused_projections,
    reductions.mean_as_matmul,
    reductions.partial_sums,
    transformers.gelu_apart,
    transformers.one_query_as_sums,
    transformers.split_depth,
    transformers.tanh_gelu,
]
OPTIMIZATIONS = [*ANY_TYPE, *HALF_TYPES]


def optimizations_for(variant: TensorRTVariant | None, precision: str) -> list[Rewrite]:
    """The optimizations to apply: those measured to be faster, which is only on TensorRT-RTX, or all when tuning."""
    if variant is None or "timed kernels" not in variant.lacks or precision.startswith(("int8", "fp8")):
        return []
    return OPTIMIZATIONS if precision in ("fp16", "bf16", "float16", "bfloat16") else ANY_TYPE


def in_phases(chosen: Sequence[Rewrite]) -> list[list[Rewrite]]:
    """Padding goes first, as it makes shapes static. The 16-bit optimizations go last, as they hide patterns."""
    phases = ([padded_rows], [each for each in ANY_TYPE if each is not padded_rows], HALF_TYPES)
    return [[each for each in phase if each in chosen] for phase in phases]
