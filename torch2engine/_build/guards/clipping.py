"""Guards on values that int8 or fp8 would clip grossly."""

from __future__ import annotations

import onnx_ir as ir

from ..precision.choice import MARGIN
from ..precision.operators import SEEN_MAXIMUM
from .magnitudes import MOST_INNER_GUARDS, MagnitudeGuards
from .writer import GuardWriter, place_of


def guard_clipping(writer: GuardWriter) -> None:
    """The limit comes from the samples' largest value and not from the scale, which may clip some of the samples.

    Every quantized layer that no other comes before is guarded, and so are the last few of the others.
    """
    first: list[ir.Node] = []
    later: list[ir.Node] = []
    behind: set[ir.Value] = set()
    for node in writer.nodes:
        is_calibrated = node.op_type == "QuantizeLinear" and SEEN_MAXIMUM in node.metadata_props
        follows = node.op_type not in ("Shape", "Size") and bool(behind.intersection(node.inputs))
        if is_calibrated:
            (later if follows else first).append(node)
        if is_calibrated or follows:
            behind.update(node.outputs)
    guards = MagnitudeGuards(writer)
    for node in (*first, *later[-MOST_INNER_GUARDS:]):
        assert node.inputs[0] is not None
        limit = MARGIN * float(node.metadata_props[SEEN_MAXIMUM])
        message = (
            f"{place_of(node)} has a value beyond {limit:.3g}, which is {MARGIN} times the largest in calibration, "
            "and would clip it. Convert with samples like this input."
        )
        guards.add(node.inputs[0], limit, message)
