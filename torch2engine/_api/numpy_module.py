"""A saved model without PyTorch."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._core.arrays import Array
from .._core.calls import structure
from .._core.calls.kinds import kind_of
from .._core.calls.signature import Signature
from .._core.calls.spec import TensorSpec
from .._core.engine import Engine
from .._core.gpu.devices import execution_device
from .._core.options import Options
from .._core.program import Part, Program
from .._core.report.report import Report
from .._core.storage.files import PathLike
from .._pipeline.loading import Starter, read_program
from .._runtime.executor import Executor, start_executor
from .._runtime.numpy_memory import NumpyMemory
from ..errors import LoadError


def load_numpy(
    path: PathLike,
    *,
    device: Any = None,
    backend: str = "auto",
    plugins: Sequence[PathLike] = (),
    cache: bool | PathLike = True,
) -> NumpyModule:
    """Loads a saved model without importing PyTorch, and returns a `NumpyModule`.

        scores = load_numpy("model.t2e")(numpy_array)

    On a GPU it needs pycuda. It refuses a model that stayed partly in PyTorch, and a file from `accelerate`. The
    arguments `path`, `device`, `backend`, `plugins` and `cache` are those of `load`. Load only files that you trust.
    """
    options = Options(backend=backend, plugins=plugins, cache=cache)
    gpu = execution_device(backend, device, for_torch=False)
    program = read_program(path, {}, gpu, options.plugin_paths)
    if program.target is not None or any(each.host is not None for each in program.kinds):
        raise LoadError(f"Part of {path} runs in PyTorch, so it needs torch2engine.load(path, model=the_model).")
    module = NumpyModule(gpu)

    def start(part: Part) -> Executor:
        return start_executor(part, module._memory, gpu, program.cuda_graphs, options.plugin_paths)

    starter, kinds = Starter(path, gpu, options, start, module._run), []
    for each in program.kinds:
        started, executors = starter.start_all(each)
        kinds.append(started)
        module._executors += executors
    starter.warn()
    module._program = replace(kinds[0], others=kinds[1:], state=program.state)
    module._signatures = [each.signature for each in kinds]
    module.reset()
    return module


class NumpyModule:
    """A converted model that takes and returns NumPy arrays. `load_numpy` makes it.

    Call it with the model's own arguments, from any thread. If an input is a pycuda `GPUArray`, the results are too.

    Attributes:
        backend: What runs the calls: "tensorrt" or "onnxruntime".
    """

    _program: Program
    _signatures: Sequence[Signature]

    def __init__(self, gpu: int | None) -> None:
        self.backend = "onnxruntime" if gpu is None else "tensorrt"
        self._executors: list[Executor] = []
        self._lock = threading.Lock()
        self._memory: Any = NumpyMemory()
        if gpu is not None:
            from .._runtime.pycuda_memory import PycudaMemory

            self._memory = PycudaMemory(gpu)
            weakref.finalize(self, self._memory.close, self._executors)

    @property
    def report(self) -> Report:
        """What the conversion did and what it checked. Print it, or `save` it as a web page."""
        return self._program.whole_report(self.backend)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype`, and a `shape` with names for its dynamic axes."""
        return self._program.inputs

    @property
    def engines(self) -> tuple[Engine, ...]:
        """The TensorRT engines. There are none if the model was converted without TensorRT."""
        return tuple(part.engine for each in self._program.kinds for part in each.parts if part.engine is not None)

    @property
    def has_state(self) -> bool:
        """Whether the calls are one stream, in which each depends on those before it."""
        return self._program.state is not None

    def reset(self) -> None:
        """Returns to the state that the model had at its conversion. Without state, it does nothing."""
        with self._lock:
            self._carried = self._program.state and self._program.state.start(np.array)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (state := self._program.state) is None:
            return self._call(args, kwargs)
        with self._lock:
            result, self._carried = self._call(args, {**kwargs, state.argument: self._carried})
            return result

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        kind = kind_of(self._signatures, args, kwargs, self._memory.is_tensor)
        signature = self._signatures[kind]
        # pycuda would need a CUDA compiler to take complex numbers apart, so those come as NumPy arrays only.
        is_tensor = NumpyMemory().is_tensor if signature.complex_parts else self._memory.is_tensor
        tensors = signature.flatten(args, kwargs, is_tensor)
        outputs = self._run(self._executors[kind], tensors)
        return signature.delivered(structure.assemble(signature.result, iter(outputs)), args, kwargs)

    def _run(self, executor: Executor, tensors: Sequence[Any]) -> list[Array]:
        with self._memory.call():
            outputs = executor(tensors)
            if all(isinstance(tensor, np.ndarray) for tensor in tensors):
                # This frees the GPU's copies here. Where pycuda's context is not current, that ends the process.
                outputs = list(map(self._memory.to_host, outputs))
            return outputs
