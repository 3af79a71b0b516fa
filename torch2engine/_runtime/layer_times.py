"""The time that each of an engine's layers takes."""

from __future__ import annotations

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core.gpu import cuda

if TYPE_CHECKING:
    from .context import Context
    from .loaded import LoadedEngine

RUNS = 7
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=\W*\[ONNX Layer|\W*$)")


@dataclass(frozen=True)
class Timing:
    """`nodes` names the graph's nodes that went into the layer."""

    layer: str
    nodes: Sequence[str]
    milliseconds: float


def time_layers(loaded: LoadedEngine, context: Context) -> list[Timing]:
    """The context has its tensors bound, and is of no further use afterwards."""
    times: dict[str, list[float]] = defaultdict(list)

    class Profiler(loaded.trt.IProfiler):  # type: ignore[misc,name-defined]
        def report_layer_time(self, layer: str, milliseconds: float) -> None:
            times[layer].append(milliseconds)

    stream, native, profiler = cuda.Stream(), context.native, Profiler()
    try:
        context.enqueue(stream.handle)
        native.profiler = profiler
        native.enqueue_emits_profile = False
        # In a CUDA graph, the host's time for launching each layer does not count.
        graph = stream.capture(context.try_enqueue) if context.can_capture(stream.handle) else None
        for _ in range(RUNS if graph else 0):
            assert graph is not None
            graph.launch(stream.handle)
            cuda.synchronize(stream.handle)
            if not native.report_to_profiler():
                times.clear()
                break
        if graph is not None:
            graph.close()
        native.enqueue_emits_profile = True
        for _ in range(0 if times else RUNS):
            context.enqueue(stream.handle)
    finally:
        cuda.synchronize(stream.handle)
        stream.close()
    origins = _origins(loaded.trt, loaded.native)
    return [
        Timing(layer, origins.get(layer) or [layer.partition("_myl")[0]], statistics.median(seen) * len(seen) / RUNS)
        for layer, seen in times.items()
    ]


def _origins(trt: Any, engine: Any) -> dict[str, list[str]]:
    text = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    layers = [layer for layer in json.loads(text, strict=False).get("Layers", []) if isinstance(layer, dict)]
    return {layer["Name"]: _NODE.findall(layer.get("Metadata", "")) for layer in layers}
