"""Comparing the first call at each new shape with the original. TensorRT can be wrong at a few sizes only."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._core.arrays import Array
from .._core.calls import structure
from .._core.graph.graph import Graph
from .._core.program import Part, Program
from .._core.warn import warn
from .._runtime.pytorch.hybrid import ENGINE_CALLS, HybridModule
from .._runtime.pytorch.memory import is_tensor, to_numpy
from .._runtime.pytorch.model_state import preserve_state
from ..errors import VerificationError
from .reference import OnnxReference, Reference
from .torch_reference import TorchReference
from .verifier import MismatchError, Verifier

Tensors = Sequence[torch.Tensor]
MakeVerifier = Callable[[Reference, Sequence[Array]], Verifier]


class ShapeChecks:
    """Remembers which shapes have passed the comparison, and which have failed it.

    `model` is a private copy of the original. Without one, each engine is compared with its graph on ONNX Runtime.
    With `falls_back`, a shape that has failed runs in `model`. `on_cpu` names the inputs that it wants on the CPU.
    """

    def __init__(
        self,
        program: Program,
        device: torch.device,
        make_verifier: MakeVerifier,
        model: nn.Module | None = None,
        on_cpu: Sequence[str] = (),
        falls_back: bool = False,
    ) -> None:
        self.model = model
        self._program, self._device, self._make_verifier = program, device, make_verifier
        self._on_cpu, self._falls_back = on_cpu, falls_back
        self._original = HybridModule(model, program, (), device) if model is not None and falls_back else None
        self._problems: dict[object, str] = {}  # Empty for a shape that has passed.
        self._lock = threading.Lock()

    def for_weights(self, program: Program, model: nn.Module | None) -> ShapeChecks:
        """The same checks after a refit. They know no shape yet."""
        return ShapeChecks(program, self._device, self._make_verifier, model, self._on_cpu, self._falls_back)

    def must_see(self, tensors: Tensors, checks_new: bool) -> bool:
        """Whether the call has to go through `run`: its shape has failed or, with `checks_new`, is new."""
        problem = self._problems.get(self._key(tensors))
        return checks_new if problem is None else bool(problem)

    def run(self, tensors: Tensors, on_engines: Callable[[Tensors], Any]) -> Any:
        """The result of `on_engines`, unless this shape fails the comparison now or has failed it before."""
        key = self._key(tensors)
        if not self._problems.get(key):
            calls: list[tuple[Part, Any, list[torch.Tensor]]] = []
            token = ENGINE_CALLS.set(calls)
            try:
                result = on_engines(tensors)
            finally:
                ENGINE_CALLS.reset(token)
            with self._lock:
                problem = self._problems[key] = self._problems.get(key) or self._compare(tensors, result, calls)
            if not problem:
                return result
            if self._original is not None:
                warn(f"{problem} Calls of this shape run in PyTorch.")
        if self._original is None:
            raise VerificationError(f"{self._problems[key]} Pad the inputs to another size.")
        return self._original(tensors)

    def _key(self, tensors: Tensors) -> object:
        engine_spec = self._program.engine_spec
        named = zip(engine_spec.inputs, tensors, strict=True)
        return tuple(str(t.tolist()) if spec.name in engine_spec.shape_inputs else t.shape for spec, t in named)

    def _compare(self, tensors: Tensors, result: Any, calls: Sequence[tuple[Part, Any, Tensors]]) -> str:
        """What is wrong with the result, if anything is."""
        program = self._program
        outputs = structure.flatten(program.signature.result, result, is_tensor)
        try:
            if self.model is not None:
                with preserve_state(self.model):
                    reference = TorchReference.like(
                        self.model, program.signature, program.engine_spec, self._on_cpu, program.is_random
                    )
                    graph = replace(program.parts[0].graph, engine_spec=program.engine_spec)
                    self._require_same(reference, graph, tensors, outputs)
            elif program.host is None:
                self._require_as_graph(program.parts[0], tensors, outputs)
            else:
                for part, execute, inputs in calls:
                    self._require_as_graph(part, inputs, execute(inputs))
        except MismatchError as mismatch:
            call = program.engine_spec.show_call([tensor.shape for tensor in tensors])
            original = "its graph on ONNX Runtime" if self.model is None else "PyTorch"
            problem = mismatch.summary.removeprefix(f"On {mismatch.test_input.label}: ")
            return f"{call}, at which the engine differs from {original}: {problem}"
        return ""

    def _require_as_graph(self, part: Part, inputs: Tensors, outputs: Tensors) -> None:
        if not part.graph.lacks_graph:
            reference = OnnxReference(part.graph, part.signature)  # A new one each time, as it keeps its results.
            self._require_same(reference, part.graph, inputs, outputs)

    def _require_same(self, reference: Reference, graph: Graph, inputs: Tensors, outputs: Tensors) -> None:
        verifier, actual = self._make_verifier(reference, list(map(to_numpy, inputs))), list(map(to_numpy, outputs))
        verifier.recheck(lambda _: actual, graph, self._device.type == "cuda", self._program.report.tolerance)
