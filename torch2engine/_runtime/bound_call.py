"""One call of an engine that is repeated on the same tensors, as a loop does with its step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._core.gpu import cuda
from .context import Context
from .loaded import LoadedEngine
from .memory import Memory, Tensor
from .stream_state import ShapeKey, StreamState

Then = Callable[[Sequence[Tensor], int], None]  # Puts more work on a stream, given the engine's outputs.


class BoundCall(StreamState):
    """It has its own scratch memory, context and outputs. Callers hold `lock`, and have the device current."""

    def __init__(
        self, loaded: LoadedEngine, memory: Memory, cuda_graphs: bool, shape_key: ShapeKey, tensors: Sequence[Tensor]
    ) -> None:
        super().__init__(loaded, memory, cuda_graphs)
        self.shape_key, self.tensors = shape_key, tensors
        self._context: Context | None = None
        self._graph: cuda.CudaGraph | None = None
        self._outputs: list[Tensor] = []

    def knows_output_sizes(self) -> bool:
        with self._compiling():
            return None not in self._general_context(self.shape_key).output_shapes

    def repeat(self, then: Then, stream: int) -> None:
        """Runs the engine, and `then`. From the second time on, the two are one CUDA graph.

        So `then` must do the same each time, allocate nothing, and not wait for the GPU.
        """
        if stream != self._stream:
            self._side.order(self._stream, stream)
            self._stream = stream
        if self._graph is not None:
            self._graph.launch(stream)
        elif self._context is not None:
            with self._loaded.compile_lock:
                self._enqueue(self._context)
            then(self._outputs, stream)
        else:
            context = self._first_run()
            then(self._outputs, stream)
            self._capture(context, then)

    def _first_run(self) -> Context:
        for _ in range(2):  # If the first try compiles kernels, its context goes with the cache that they went into.
            with self._compiling():
                context = self._run_in_new_context(one_shape=self._cuda_graphs)
                if self._cuda_graphs and not self._agrees_with_general_kernels(
                    self.shape_key, self.tensors, self._outputs
                ):
                    context = self._run_in_new_context(one_shape=False)
                self._contexts.clear()
            if context.factory is self._factory:
                break
        return context

    def _run_in_new_context(self, one_shape: bool) -> Context:
        context = self.new_context(self.shape_key, one_shape)
        self._outputs = context.bind([self.tensors[each.index] for each in self._loaded.inputs], self._memory.buffer)
        self._enqueue(context)
        return context

    def _capture(self, context: Context, then: Then) -> None:
        def enqueue(stream: int) -> bool:
            if is_enqueued := context.try_enqueue(stream):
                then(self._outputs, stream)
            return is_enqueued

        with self._loaded.compile_lock:
            if self._cuda_graphs and context.can_capture(self._side.handle):
                self._graph = self._side.capture(enqueue)
                if self._graph is None:  # A capture that failed leaves its context in an unknown state.
                    self._cuda_graphs = False
                    return
        self._context = context

    def forget_graphs(self) -> None:
        super().forget_graphs()
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.close()
        with self._loaded.compile_lock:
            self._context = None
