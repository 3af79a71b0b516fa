"""A built engine."""

from __future__ import annotations

from dataclasses import dataclass

from .gpu.tensorrt import TensorRTVariant
from .graph.graph import Graph
from .storage.files import PathLike, replacing
from .storage.spool import Bytes


@dataclass(frozen=True, eq=False, repr=False)
class Engine:
    """A serialized TensorRT engine, and the `graph` that it was built from."""

    graph: Graph
    variant: TensorRTVariant
    version: str
    stored_plan: Bytes
    kernels: Bytes
    tf32: bool
    refittable: tuple[str, ...] = ()  # The weights that the plan can take new values for.

    flavour = property(lambda self: self.variant)  # The name that earlier releases had for it.

    @property
    def plan(self) -> bytes:
        return self.stored_plan.read()

    @property
    def built_with(self) -> str:
        return f"{self.variant.title} {self.version}"

    def save(self, path: PathLike) -> None:
        """Writes the raw plan, as trtexec's --saveEngine does."""
        with replacing(path) as file:
            file.writelines(self.stored_plan)

    def __repr__(self) -> str:
        return f"Engine({self.built_with}, {self.stored_plan.size:,} bytes)"

    def __deepcopy__(self, memo: object) -> Engine:
        return self
