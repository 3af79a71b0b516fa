"""Starting an executor that works on torch tensors, and calling one with NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from ..._core.arrays import Array
from ..._core.program import Part
from ..executor import Executor, start_executor
from ..stream_state import capturing
from .memory import TorchMemory, from_numpy, to_numpy

# Later runs may replay a CUDA graph with other kernels, and a kernel with a race can be right the first time.
_REPEATS = 6

TensorRun = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def torch_device(gpu: int | None) -> torch.device:
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def executor_for(part: Part, gpu: int | None, cuda_graphs: bool, plugins: tuple[str, ...]) -> Executor:
    if gpu is not None:
        torch.cuda.init()
    return start_executor(part, TorchMemory(torch_device(gpu)), gpu, cuda_graphs, plugins)


def on_arrays(run: TensorRun) -> Callable[[Sequence[Array]], list[Array]]:
    return lambda arrays: [to_numpy(tensor) for tensor in run([from_numpy(array) for array in arrays])]


def repeats_of(run: TensorRun, gpu: int | None) -> Callable[[Sequence[Array], bool], Iterator[list[Array]]] | None:
    """For verification on a GPU, which runs each input several times."""
    return None if gpu is None else functools.partial(_distinct_results, run, gpu)


def _distinct_results(run: TensorRun, gpu: int, arrays: Sequence[Array], capture: bool) -> Iterator[list[Array]]:
    """The first run's result, and each later one that differs from the one before. They are compared on the GPU."""
    tensors = [from_numpy(array).cuda(gpu) for array in arrays]
    previous: Sequence[torch.Tensor] = ()
    for _ in range(_REPEATS):
        with capturing(capture):  # Not at shapes that may never come again, as a capture compiles kernels.
            result = run(tensors)
        if not previous or not all(map(torch.equal, previous, result)):
            yield [to_numpy(tensor) for tensor in result]
        previous = result
