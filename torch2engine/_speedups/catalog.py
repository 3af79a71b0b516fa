"""Every speed-up. Of those that match a node, the first is used."""

from __future__ import annotations

from .._rewrites.form import Rewrite
from .._tensorrt import Flavour
from . import convolutions, rows

# These save work, or suit any kernel library.
ANY_TYPE: list[Rewrite] = [
    convolutions.patch_product,
    convolutions.pooled_product,
    rows.only_used_rows,
    rows.row_factor_after_product,
    rows.transpose_after_product,
]
# These steer around TensorRT-RTX's choice of 16-bit kernels.
HALF_TYPES: list[Rewrite] = [
    convolutions.dilation_as_rows,
    convolutions.folded_stem,
    convolutions.paired_samples,
    convolutions.polyphase_upsampling,
    convolutions.unrolled_window,
]
SPEEDUPS = [*ANY_TYPE, *HALF_TYPES]


def speedups_for(flavour: Flavour | None, precision: str) -> list[Rewrite]:
    """Those that were measured to be faster, which is only on TensorRT-RTX. Tuning tries them all anywhere."""
    if flavour is None or "timed kernels" not in flavour.lacks or precision in ("int8", "fp8"):
        return []
    return SPEEDUPS if precision in ("fp16", "bf16", "float16", "bfloat16") else ANY_TYPE
