"""One run of the worker, as the parent process sees it."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..._core.arrays import FLOATS
from ..._core.calls.spec import SEED, SEED_SHAPE, corner
from ..._core.child import ChildDiedError, Message, Send, run_in_child
from ..._core.gpu.builder_config import BuilderConfig
from ..._core.gpu.tensorrt import TensorRTVariant
from ..._core.graph.graph import Graph
from ..._core.progress import log, progress_display
from ..._core.storage.files import no_temporary_space, temporary_folder
from ..._core.storage.spool import Chunk, Spool, blocks
from ...errors import brief

BUILD_TIME_LIMIT = 3600.0
# TensorRT's own source positions and error codes, and what it says of a missing GPU.
_NOISE = re.compile(
    r"\[checkMacros\S*\] .*|(\[?\w+[.:]\S+ )?Error Code \d+: | In \w+ at /_src[^\s)]+|^Assertion failed: .*?: "
)
_UNKNOWN = re.compile(r"plugin|Op type \S+ is not supported", re.IGNORECASE)
_PROFILE = re.compile(r"self-consistent|kMIN|violated")


@dataclass(frozen=True)
class Settings:
    variant: TensorRTVariant
    device: int | None = None
    workspace: int | None = None
    plugins: tuple[str, ...] = ()
    timeout: float = BUILD_TIME_LIMIT
    progress: bool | None = False
    tf32: bool = True
    refittable: bool = False
    timings: Path | None = None  # The file in which TensorRT keeps its timings from build to build.
    config: BuilderConfig = field(default_factory=BuilderConfig)

    @property
    def allows_tf32(self) -> bool:
        return self.tf32 and self.config.tf32


@dataclass(frozen=True)
class Built:
    version: str
    plan: Chunk
    kernels: Chunk
    shape_inputs: tuple[str, ...]
    refittable: tuple[str, ...]
    shape_outputs: tuple[str, ...]
    output_shapes: Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Refusal:
    """`stage` is "start", "parse", "build", "load" or "timeout". `node` is the node that TensorRT named, if any."""

    stage: str
    reason: str
    node: str = ""

    @property
    def lacks_operator(self) -> bool:
        return bool(_UNKNOWN.search(self.reason))

    @property
    def blames_profile(self) -> bool:
        return bool(_PROFILE.search(self.reason))


def run_builder(graph: Graph, settings: Settings) -> Built | Refusal:
    engine_spec = graph.engine_spec
    stage, since = "start", time.perf_counter()
    with temporary_folder() as folder, _showing_phases(settings.progress) as show:

        def listen(event: Message) -> None:
            nonlocal stage, since
            if "stage" in event or not event:
                log.info("TensorRT's %s: %.1f s", stage, time.perf_counter() - since)
                stage, since = event.get("stage", stage), time.perf_counter()
            show(event)

        graph.write(folder / "graph.onnx", external=graph.weight_bytes > 64 << 20)
        job = {
            "variant": settings.variant.module,
            "device": settings.device,
            "workspace": settings.workspace,
            "large": graph.weight_bytes > 1 << 30,
            "tf32": settings.allows_tf32,
            "optimization_level": settings.config.optimization_level,
            "sparse_weights": settings.config.sparse_weights,
            "version_compatible": settings.config.version_compatible,
            "hardware_compatibility": settings.config.hardware_compatibility,
            # Other weights may decide shapes, and must be constants. TensorRT-RTX needs a GPU for a refittable plan.
            "refittable": [name for name, weight in graph.weights.items() if weight.dtype in FLOATS]
            if settings.refittable and settings.device is not None
            else [],
            "timings": settings.timings and str(settings.timings),
            "plugins": settings.plugins,
            "verbose": log.isEnabledFor(logging.DEBUG),
            "graph": str(folder / "graph.onnx"),
            "plan": str(folder / "plan"),
            "kernels": str(folder / "kernels"),
            "values": dict(engine_spec.values),
            "profiles": [
                {spec.name: [spec.sized(corner(profile, which)) for which in range(3)] for spec in engine_spec.inputs}
                | {SEED: [SEED_SHAPE] * 3}
                for profile in engine_spec.plan_profiles
            ],
        }
        try:
            result = run_in_child("torch2engine._build.builder.worker", job, settings.timeout, listen)
        except ChildDiedError as death:
            return Refusal("timeout" if death.timed_out else stage, f"{settings.variant.title} {death}")
        listen({})
        if "disk_full" in result:
            raise no_temporary_space(OSError(*result["disk_full"]))
        if "problems" in result:
            texts = dict.fromkeys(_NOISE.sub("", brief(problem["text"], 2000)) for problem in result["problems"][:3])
            node = next((problem["node"] for problem in result["problems"] if problem.get("node")), "")
            return Refusal(result["stage"], brief(" ".join(texts), 600), node)
        spool = Spool()
        (folder / "kernels").touch()
        with (folder / "plan").open("rb") as plan, (folder / "kernels").open("rb") as kernels:
            stored = spool.add(blocks(plan)), spool.add(blocks(kernels))
        inputs, weights, outputs = (tuple(result[key]) for key in ("shape_inputs", "refittable", "shape_outputs"))
        return Built(result["version"], *stored, inputs, weights, outputs, result["output_shapes"])


@contextmanager
def _showing_phases(progress: bool | None) -> Iterator[Send]:
    """Gives a listener for the builder's events. It shows the innermost phase that is under way."""
    phases: dict[str, tuple[int, int]] = {}
    with progress_display(progress) as display, display.showing(stage="Building engine", detail=""):

        def listen(event: Message) -> None:
            if "log" in event:
                log.debug("TensorRT: %s", event["log"])
            elif "steps" in event:
                phases[event["phase"]] = (0, event["steps"])
            elif "done" in event and event["phase"] in phases:
                phases[event["phase"]] = (event["done"], phases[event["phase"]][1])
            elif "finished" in event:
                phases.pop(event["phase"], None)
            if phases and "phase" in event:
                name, (done, steps) = list(phases.items())[-1]
                display.show(detail=f"{name[:40]} {done}/{steps}")

        yield listen
