"""Time per layer, under the user's own names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .._core.graph.graph import all_nodes
from .._core.graph.origin import Origin
from .._core.program import Part
from .layer_times import Timing


@dataclass(frozen=True)
class LayerTime:
    """One of the engine's layers, which may have fused several `operators` from several `submodules`."""

    layer: str
    submodules: tuple[str, ...]
    operators: tuple[str, ...]
    milliseconds: float

    @property
    def place(self) -> str:
        return _few(self.submodules) or "forward"

    @property
    def work(self) -> str:
        return _few(self.operators) or self.layer

    def __str__(self) -> str:
        return f"{self.work} in {self.place} ({self.milliseconds:.3g} ms)"


def _few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def attributed(timings: Iterable[Timing], part: Part) -> list[LayerTime]:
    nodes = {node.name: node for node in all_nodes(part.graph.skeleton.graph) if node.op_type != "Constant"}
    prefix = part.path.partition("[")[0]
    layers = []
    for timing in timings:
        members = [nodes[name] for name in timing.nodes if name in nodes]
        paths = (f"{prefix}.{Origin.parse(node.doc_string).submodule}".strip(".") for node in members)
        operators = dict.fromkeys(node.op_type for node in members if node.op_type != "Cast" or len(members) == 1)
        layers.append(
            LayerTime(timing.layer, tuple(dict.fromkeys(filter(None, paths))), tuple(operators), timing.milliseconds)
        )
    return layers


def table(layers: Sequence[LayerTime], where: str) -> str:
    total = sum(layer.milliseconds for layer in layers)
    width = max((len(layer.place) for layer in layers), default=0)
    rows = [
        f"{layer.milliseconds:9.4f} {layer.milliseconds / (total or 1):6.1%}  {layer.place:<{width}}  {layer.work}"
        for layer in layers
    ]
    head = f"{'ms':>9} {'share':>6}  {'submodule':<{width}}  operators"
    return "\n".join([head, *rows, f"{total:9.4f} in {len(layers)} layers, on {where}"])
