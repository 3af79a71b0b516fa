"""Engines for which `check_new_shapes` is turned on unasked, because TensorRT is known to be wrong at a few sizes."""

from __future__ import annotations

from .._core.gpu import cuda
from .._core.gpu.tensorrt import RTX
from .._core.graph.analysis import typed
from .._core.graph.transposed_rows import has_transposed_rows
from .._core.program import Part, Program

NOTE = (
    "The first call at each new shape is checked, as this TensorRT gets some of the model's 16-bit matmuls wrong at a "
    "few sizes on this GPU. precision='fp32' needs no such check."
)


def must_check_shapes(program: Program, gpu: int | None) -> bool:
    if gpu is None or not cuda.describe(gpu).endswith("(compute capability 9.0)"):
        return False
    is_affected = (p for p in program.parts if p.engine and p.engine.variant == RTX and p.engine.version[:4] == "1.6.")
    return any(map(has_faulty_matmul, is_affected))


def has_faulty_matmul(part: Part) -> bool:
    graph = part.graph
    if graph.lacks_graph or not graph.engine_spec.profiles[0]:
        return False
    return any(map(has_transposed_rows, typed(graph).graph.all_nodes()))
