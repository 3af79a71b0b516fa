"""The CUDA graphs of one shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .._core.gpu import cuda
from .context import Context
from .loaded import LoadedEngine
from .memory import Memory, Tensor

MAX_IN_PLACE = 32
_SIGHTINGS_BEFORE_CAPTURE = 2
_MISSES_REMEMBERED = 4096


class CapturedGraph:
    """One graph works on buffers of its own, so that any call can be copied in and out.

    Allocators hand out the same addresses again and again. So further graphs work in place, each on one set of them.
    """

    def __init__(
        self,
        loaded: LoadedEngine,
        memory: Memory,
        context: Context,
        buffers: tuple[list[Tensor], list[Tensor]],
        side: cuda.Stream,
        size: int,
    ) -> None:
        """The context has run once at this shape, on `buffers`: inputs, with None for shapes, and outputs."""
        self.size = size
        self._loaded = loaded
        self._memory = memory
        self._context = context
        self._inputs, self._outputs = buffers
        self._on_device = [buffer for buffer in self._inputs if buffer is not None]
        self._copied = [b.index for b, buffer in zip(loaded.inputs, self._inputs, strict=True) if buffer is not None]
        self._side = side
        self._copying: cuda.CudaGraph | None = None
        self._in_place: dict[tuple[int, ...], cuda.CudaGraph] = {}
        self._sightings: Counter[tuple[int, ...]] = Counter()
        self._misses = 0

    def prepare(self) -> bool:
        """Whether the engine can be captured."""
        self._copying = self._copying or self._capture(self._inputs, self._outputs)
        return self._copying is not None

    def run_in_place(self, tensors: Sequence[Tensor], stream: int) -> tuple[list[Tensor], bool]:
        """New outputs, and whether a graph for these addresses is filling them."""
        memory = self._memory
        outputs = list(map(memory.empty_like, self._outputs))
        graph = self._in_place.get(memory.addresses(tensors, outputs))
        if graph is not None:
            graph.launch(stream)
        return outputs, graph is not None

    def run_by_copying(self, tensors: Sequence[Tensor], outputs: list[Tensor], stream: int, may_capture: bool) -> None:
        assert self._copying is not None
        self._memory.copy_all(self._on_device, [tensors[index] for index in self._copied])
        self._copying.launch(stream)
        self._memory.copy_all(outputs, self._outputs)
        if may_capture and self._copying.is_self_contained:
            self._learn(tensors, outputs)

    def _learn(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> None:
        self._misses += 1
        if self._misses % _MISSES_REMEMBERED == 0:  # The caller no longer uses the remembered addresses.
            self._forget_addresses()
        if len(self._in_place) >= MAX_IN_PLACE:
            return
        addresses = self._memory.addresses(tensors, outputs)
        self._sightings[addresses] += 1
        if self._sightings[addresses] == _SIGHTINGS_BEFORE_CAPTURE:
            bound = [(tensors[binding.index], binding) for binding in self._loaded.inputs]
            if all(binding.on_host or self._memory.is_usable(tensor, binding.dtype) for tensor, binding in bound):
                graph = self._capture([tensor for tensor, _ in bound], outputs)
                self._in_place.update({addresses: graph} if graph else {})

    def _capture(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> cuda.CudaGraph | None:
        supply = iter(outputs)
        with self._loaded.compile_lock:
            self._context.bind(inputs, lambda *_: next(supply))
            return self._side.capture(self._context.try_enqueue)

    def _forget_addresses(self) -> None:
        while self._in_place:
            self._in_place.popitem()[1].close()
        self._sightings.clear()

    def close(self) -> None:
        """Frees the CUDA graphs. `prepare` captures them again."""
        self._forget_addresses()
        if self._copying is not None:
            self._copying.close()
            self._copying = None
