"""What runs a part: TensorRT on a GPU, or else ONNX Runtime."""

from __future__ import annotations

from .._core.program import Part
from .memory import Memory
from .on_onnxruntime import OnnxRuntimeExecutor
from .on_tensorrt import TensorRTExecutor

Executor = OnnxRuntimeExecutor | TensorRTExecutor


def start_executor(
    part: Part, memory: Memory, gpu: int | None, cuda_graphs: bool, plugins: tuple[str, ...]
) -> Executor:
    if gpu is None:
        return OnnxRuntimeExecutor(part.graph, memory)
    assert part.engine is not None
    return TensorRTExecutor(part.engine, memory, gpu, cuda_graphs, plugins)
