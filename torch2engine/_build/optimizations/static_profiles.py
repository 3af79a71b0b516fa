"""The shapes at which a dynamic engine is made as fast as a static one.

TensorRT fuses less where it cannot prove that two sizes are equal. A profile of a single shape has no such doubt.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ..._core.arrays import Calls
from ..._core.calls.spec import EngineSpec, corner
from ..._core.graph.graph import Graph

MOST_STATIC_WHEN_TUNING = 12
# Each profile is a build of its own, which a tiny model does not repay and a huge one cannot afford.
WEIGHT_BYTES = range(4 << 20, 1 << 30)
# A profile adds half to the build's time, which grows with the nodes. BERT-base has about 1,000.
MOST_NODES = 1200


def static_sizes(graph: Graph, calls: Calls, tune: bool) -> tuple[Mapping[str, int], ...]:
    """The first profile's `opt`, unless the graph is very large.

    Tuning adds the other `opt`s, the samples' sizes and, if just one axis varies, its ends and the powers of two.
    """
    engine_spec = graph.engine_spec
    if graph.weight_bytes not in WEIGHT_BYTES or any(guard.on_data for guard in engine_spec.checks):
        return ()
    if not tune and sum(node.op_type != "Constant" for node in graph.skeleton.graph.node) > MOST_NODES:
        return ()
    ranged = [(p, [axis for axis, (low, _, high) in p.items() if low < high]) for p in engine_spec.profiles]
    lines = [(profile, axes[0]) for profile, axes in ranged if len(axes) == 1]
    points = [corner(profile, 1) for profile, axes in ranged if axes]
    if not points or not tune:
        return _valid(points, engine_spec)[:1]
    points += [corner(profile, which) for profile, _ in lines for which in (2, 0)]
    seen = Counter(tuple(engine_spec.sizes_of(call).items()) for call in calls)
    points += [dict(sizes) for sizes, _ in seen.most_common()]
    for profile, axis in lines:
        low, _, high = profile[axis]
        points += [{**corner(profile, 1), axis: 1 << n} for n in range(high.bit_length()) if 1 << n >= low]
    return _valid(points, engine_spec)[:MOST_STATIC_WHEN_TUNING]


def _valid(points: Sequence[Mapping[str, int]], engine_spec: EngineSpec) -> tuple[Mapping[str, int], ...]:
    valid = [sizes for sizes in points if all(sizes.values()) and all(c.holds(sizes) for c in engine_spec.conditions)]
    distinct = {tuple(sorted(sizes.items())): sizes for sizes in valid}
    return tuple(distinct.values())
