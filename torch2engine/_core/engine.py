"""A built engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from .calls.spec import DATA_CHECK
from .gpu.builder_config import BuilderConfig
from .gpu.tensorrt import TensorRTVariant
from .graph.graph import Graph
from .storage.files import PathLike, replacing
from .storage.spool import Bytes
from .warn import warn


@dataclass(frozen=True)
class BuildInfo:
    """What is known of how a plan was built.

    `plugins` has the file names of the plugin libraries. They are for messages, and are never loaded.
    `gpu` and `shape_outputs`, the outputs that are shape tensors, are known only of a plan that was built on a GPU.
    `output_shapes` are as TensorRT has inferred them, with -1 for a size that varies.
    """

    config: BuilderConfig = field(default_factory=BuilderConfig)
    plugins: tuple[str, ...] = ()
    gpu: str = ""
    shape_outputs: tuple[str, ...] = ()
    output_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | None) -> BuildInfo:
        if data is None:
            return cls()
        return cls(
            replace(BuilderConfig(**data["config"]), timing_cache=None),  # A file must not choose a path to write.
            tuple(map(str, data["plugins"])),
            str(data["gpu"]),
            tuple(map(str, data["shape_outputs"])),
            {name: list(map(int, shape)) for name, shape in data["output_shapes"].items()},
        )


@dataclass(frozen=True, eq=False, repr=False)
class Engine:
    """A built TensorRT engine, for use in another runtime. `build_engine` and `EngineModule.engines` give these.

    Attributes:
        graph: The `Graph` that it was built from.
        version: The version of TensorRT that built it.
    """

    graph: Graph
    variant: TensorRTVariant
    version: str
    stored_plan: Bytes
    kernels: Bytes
    tf32: bool
    refittable: tuple[str, ...] = ()  # The weights that the plan can take new values for.
    build_unguarded: Callable[[Engine], Engine] | None = None  # Only where it has range guards.
    info: BuildInfo = field(default_factory=BuildInfo)
    allows_host_code: bool = False  # Only where this process has built the plan, so no saved file can set it.

    flavour = property(lambda self: self.variant, doc="The name that earlier releases had for `variant`.")

    @property
    def unguarded(self) -> Engine:
        """This engine without range guards, whose output other runtimes would not expect. That takes one more build."""
        if self.build_unguarded is None:
            return self
        if self.graph.lacks_graph:
            warn(
                f"The plan keeps its range guards, and their extra output {DATA_CHECK!r}, as the module was "
                "saved with graph=False. For a plan without them, convert with guards=False."
            )
            return self
        return self._built_unguarded

    @cached_property
    def _built_unguarded(self) -> Engine:
        assert self.build_unguarded is not None
        return self.build_unguarded(self)

    @property
    def plan(self) -> bytes:
        """The serialized engine. It has no guards on indices and overflow, so reading it may take one more build."""
        return self.unguarded.stored_plan.read()

    @property
    def built_with(self) -> str:
        """The TensorRT that built it, such as "TensorRT-RTX 1.6.1.120"."""
        return f"{self.variant.title} {self.version}"

    def save(self, path: PathLike) -> None:
        """Writes `plan` to a file, as trtexec's --saveEngine does."""
        plan = self.unguarded.stored_plan
        with replacing(path) as file:
            file.writelines(plan)

    def __repr__(self) -> str:
        return f"Engine({self.built_with}, {self.stored_plan.size:,} bytes)"

    def __deepcopy__(self, memo: object) -> Engine:
        return self
