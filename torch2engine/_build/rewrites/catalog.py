"""Every rewrite. Of those that match a node, the first is used."""

from __future__ import annotations

from collections.abc import Callable

from ..._core.gpu.tensorrt import TensorRTVariant
from ...errors import InputError
from . import (
    arithmetic,
    batch_norm,
    confusable_matmuls,
    control_flow,
    exponentials,
    full_precision,
    function_bodies,
    grids,
    half_types,
    index_types,
    integers,
    large_integers,
    losses,
    masks,
    nearest,
    non_finite,
    quantized,
    races,
    ranges,
    regions,
    resampling,
    resizing,
    sampling,
    scatter,
    selection,
    sequences,
    signal,
    suppression,
    top_k,
    unsigned,
)
from .form import Apply, Rewrite, rewrite

# These tidy the graph, and are done with before the others begin.
TIDYING: list[Rewrite] = [
    arithmetic.add_of_filled_tensor,
    batch_norm.batch_norm_into_conv,
    control_flow.if_of_two_ranks,
    control_flow.branches_of_varying_size,
    control_flow.squeeze_without_axes,
    function_bodies.function_body,
    index_types.slice_of_one_index_type,
    masks.masked_update,
    quantized.quantized_in_float,
    scatter.shape_of_scatter,
    selection.repeated_nonzero,
    selection.rotation_as_slices,
    sequences.joined_sequence,
    sequences.sequence_item,
    sequences.sequence_length,
]
REWRITES: list[Rewrite] = [
    arithmetic.cumulative_product,
    arithmetic.elu_by_exp,
    arithmetic.float_remainder,
    arithmetic.identity_matrix,
    control_flow.bounded_loop,
    exponentials.stable_log_softmax,
    exponentials.stable_log_sum_exp,
    exponentials.stable_softplus,
    grids.affine_grid,
    grids.deformable_convolution,
    half_types.norm_of_one_type,
    half_types.sum_in_float32,
    integers.bit_cast_of_integers,
    integers.bit_shift,
    unsigned.wide_unsigned_integers,
    integers.narrow_integers,
    integers.truth_values_as_integers,
    integers.bitwise_logic,
    integers.bitwise_not,
    large_integers.integer_power,
    large_integers.integer_product,
    large_integers.integer_sum,
    large_integers.truncated_remainder,
    losses.cross_entropy,
    losses.negative_log_likelihood,
    non_finite.clip_with_nan,
    non_finite.extreme_with_nan,
    non_finite.far_grid_coordinates,
    non_finite.index_of_nan,
    non_finite.linear_resize_of_rows,
    non_finite.max_pool_with_nan,
    non_finite.one_sided_clip,
    non_finite.sign_of_nan,
    arithmetic.triangle_by_mask,
    arithmetic.vector_as_matrix,
    arithmetic.vector_as_row,
    ranges.bounded_range,
    ranges.size_from_data,
    regions.roi_align,
    regions.roi_pool,
    resampling.ceil_mode_pool,
    resampling.dilated_max_pool,
    resampling.dilated_average_pool,
    resampling.power_pool,
    resampling.fold,
    resampling.max_pool_indices,
    nearest.nearest_by_gathers,
    resizing.antialiased_resize,
    resizing.resize_by_gathers,
    resizing.resize_to_exact_length,
    resizing.unusual_resize,
    sampling.active_dropout,
    sampling.bernoulli,
    sampling.fresh_noise,
    sampling.multinomial,
    scatter.scatter_elements_reduction,
    scatter.scatter_nd_reduction,
    scatter.empty_assignment,
    scatter.masked_assignment,
    scatter.scatter_of_many,
    scatter.tensor_scatter,
    scatter.copy_of_scatter,
    selection.compress,
    selection.nonzero,
    selection.stored_reduction,
    exponentials.stored_losses,
    selection.unique,
    signal.fourier_transform,
    signal.short_time_fourier_transform,
    suppression.non_max_suppression,
    top_k.large_top_k,
]

FOR_REFITTING: list[Rewrite] = [batch_norm.batch_norm_as_scale]

_registered: list[Rewrite] = []


def register_rewrite(*operators: str) -> Callable[[Apply], Apply]:
    """Returns a decorator that registers a replacement for ONNX nodes, for every later build in this process.

        @register_rewrite("Softsign")
        def softsign(node, ops):
            x = node.inputs[0]
            return ops.Div(x, ops.Add(ops.Abs(x), 1.0))

    The function gets an `onnx_ir.Node`. `ops.Name(*inputs, **attributes)` writes an ONNX node, and turns numbers and
    lists into constants. Return the values that replace the node's outputs, or None to leave the node as it is.

    Once a rewrite is registered, engines are no longer cached.

    Args:
        operators: The names of the ONNX operators to match.
    """
    if not operators or not all(isinstance(operator, str) for operator in operators):
        raise InputError('Name the ONNX operators to match: @register_rewrite("Det").')

    def register(apply: Apply) -> Apply:
        _registered.insert(0, rewrite(*operators, name=apply.__name__)(apply))
        return apply

    return register


def has_registered_rewrites() -> bool:
    return bool(_registered)


def rewrites_for(variant: TensorRTVariant | None, refittable: bool) -> tuple[list[Rewrite], list[Rewrite]]:
    """Those that tidy, and those that this TensorRT needs."""
    needed = [each for each in REWRITES if each.lacking is None or variant is None or each.lacking in variant.lacks]
    return [*_registered, *TIDYING], [*_registered, *needed, *(FOR_REFITTING if refittable else ())]


def last_rewrites_for(variant: TensorRTVariant | None, tf32: bool) -> list[list[Rewrite]]:
    """Those that must wait until the precision is settled, in phases."""
    splits = variant and "TF32 switch" in variant.lacks and not tf32
    return [
        [function_bodies.attention_in_float32],
        [full_precision.depthwise_as_sums, full_precision.split_products] if splits else [],
        [confusable_matmuls.distinct_matmul_sizes],
    ]


def rewrites_at_build(variant: TensorRTVariant) -> list[Rewrite]:
    """Those that a graph from a saved file may need too. They take no samples, and make no weights or checks."""
    return [races.unfused_result, races.unfused_gate, races.unfused_operands] if variant.has_races else []
