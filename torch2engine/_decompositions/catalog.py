"""Every decomposition."""

from __future__ import annotations

from . import complex_numbers, detection, fourier, images, indexing, matrices, scans, tracer_gaps
from .form import Decomposition

DECOMPOSITIONS: list[Decomposition] = [
    *(complex_numbers.from_parts, complex_numbers.polar, complex_numbers.view_as_complex),
    *(detection.batched_nms, detection.paste_masks, detection.pooler_scales, detection.resize_image),
    detection.multiscale_roi_align,
    *(*fourier.TRANSFORMS, fourier.istft, fourier.stft),
    *(*images.ADAPTIVE_POOLS, images.antialiased_interpolate, images.deformable_convolution),
    *(*indexing.IN_PLACE, indexing.accumulating_put, indexing.bincount, indexing.index_add, indexing.max_unpool),
    *(indexing.multinomial, indexing.repeat_interleave, indexing.scatter_reduce, indexing.sliding_windows),
    *(images.fold, indexing.masked_assignment, indexing.movedim, indexing.unique, indexing.unflatten),
    *(matrices.cholesky, matrices.determinant, matrices.diag_embed, matrices.inverse, matrices.solve, matrices.trace),
    *(scans.bucketize, scans.cummax, scans.cummin, scans.cumprod, scans.kthvalue, scans.logcumsumexp, scans.median),
    *(scans.quantile, scans.searchsorted),
    *(*tracer_gaps.BITWISE, tracer_gaps.assertion, tracer_gaps.attention, tracer_gaps.bitwise_not),
    *(
        tracer_gaps.check,
        tracer_gaps.dot_product_attention,
        tracer_gaps.pad_packed_sequence,
        tracer_gaps.shift_left,
        tracer_gaps.shift_right,
    ),
]
