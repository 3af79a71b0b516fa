"""Repeating a step on the same tensors, with no wait for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..executor import Executor
from ..on_tensorrt import TensorRTExecutor

Then = Callable[[Sequence[Tensor]], None]


class Replay:
    """Each call runs the engine on `tensors`, and then hands its outputs to a function that updates them in place.

    On a GPU the two are one CUDA graph, so that function must do the same each time, allocate nothing, and not wait.
    Where `executor` is None or cannot do that, `run` computes the outputs.
    """

    def __init__(
        self, executor: Executor | None, run: Callable[[Sequence[Tensor]], Sequence[Tensor]], tensors: Sequence[Tensor]
    ) -> None:
        self._run, self._tensors = run, tensors
        self._bound = None
        # PyTorch's deterministic kernels for indexing allocate memory.
        if isinstance(executor, TensorRTExecutor) and not torch.are_deterministic_algorithms_enabled():
            self._executor, self._bound = executor, executor.bind(tensors)
        with torch.inference_mode(False):
            self._tripped = torch.zeros((), dtype=torch.int32, device=tensors[0].device)

    @property
    def defers_guards(self) -> bool:
        """Whether the outputs may be NaN, for a reason that only `finish` gives."""
        return self._bound is not None and self._executor.data_check is not None

    def __call__(self, then: Then) -> None:
        if self._bound is None:
            then(self._run(self._tensors))
            return

        def on_stream(outputs: Sequence[Tensor], stream: int) -> None:
            device = self._tripped.device
            current = torch.cuda.current_stream(device)
            with torch.cuda.stream(
                current if stream == current.cuda_stream else torch.cuda.ExternalStream(stream, device)  # type: ignore[no-untyped-call]
            ):
                if (index := self._executor.data_check) is not None:
                    torch.maximum(self._tripped, outputs[index].view(()), out=self._tripped)
                then(outputs[: self._executor.output_count])

        self._executor.repeat(self._bound, on_stream)

    def finish(self) -> None:
        """Waits for the calls so far, and raises `InputError` if one has tripped a guard."""
        number = int(self._tripped)
        if self._bound is not None and number:
            self._tripped.zero_()
            self._executor.raise_if_failed(number, self._bound)

    def close(self) -> None:
        bound, self._bound = self._bound, None
        if bound is not None:
            self._executor.release(bound)
