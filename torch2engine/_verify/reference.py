"""The model that a conversion is measured against."""

from __future__ import annotations

import abc
import hashlib
from collections.abc import Sequence
from functools import cached_property

from .._core.arrays import Array, StoredArray, numpy_dtype
from .._core.calls.signature import Signature
from .._core.graph.graph import Graph
from .._core.storage.spool import Spool
from .._runtime.on_onnxruntime import CpuSession
from ..errors import Error
from .graph_ties import graph_ties as graph_ties
from .ties import Ties

_MOST_KEPT = 4 << 30  # Bytes of outputs, which wait in a temporary file.


class ReferenceFailedError(Exception):
    """The model itself does not take these inputs."""


class Reference(abc.ABC):
    """`on_gpu` says whether the user's model is on one."""

    name: str
    on_gpu = False
    is_random = False
    is_too_coarse = False  # Whether an engine has passed only against `run_in_float32`.

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._spool, self._kept = Spool(), 0
        self._results: dict[bytes, list[StoredArray] | str] = {}

    def expected(self, arrays: Sequence[Array], is_sample: bool = False) -> list[Array]:
        """Like `run`, but the model runs only once for each input."""
        digest = hashlib.sha256(repr([is_sample, *((array.shape, array.dtype) for array in arrays)]).encode())
        for array in arrays:
            digest.update(array.tobytes())
        key = digest.digest()
        if isinstance(known := self._results.get(key), str):
            raise ReferenceFailedError(known)
        if known is not None:
            return [stored.read() for stored in known]
        try:
            outputs = self.run_sample(arrays) if is_sample else self.run(arrays)
        except ReferenceFailedError as error:
            self._results[key] = str(error)
            raise
        self._kept += sum(array.nbytes for array in outputs)
        if self._kept <= _MOST_KEPT:
            self._results[key] = [StoredArray.of(array, self._spool) for array in outputs]
        return outputs

    def run_sample(self, arrays: Sequence[Array]) -> list[Array]:
        return self.run(arrays)

    @property
    def runs_on_gpu(self) -> bool:
        """Whether the original does, or a copy of it. Then many more runs are cheap."""
        return self.on_gpu

    def run_rounded(self, arrays: Sequence[Array], dtype: str, *, noise: float = 0) -> list[Array]:
        """The result with the matmuls and convolutions in reduced precision, and each off by up to `noise`."""
        raise ReferenceFailedError(f"{self.name} cannot round its layers to {dtype}")

    def run_in_float32(self, arrays: Sequence[Array]) -> list[Array]:
        """The result of a 16-bit model without its own rounding, in the usual types."""
        raise ReferenceFailedError(f"{self.name} has no other result in float32")

    def run_as_verified(self, arrays: Sequence[Array]) -> list[Array]:
        """The result that a verified engine is known to be near."""
        return self.run_in_float32(arrays) if self.is_too_coarse else self.run(arrays)

    @abc.abstractmethod
    def run(self, arrays: Sequence[Array]) -> list[Array]: ...

    @abc.abstractmethod
    def ties(self, arrays: Sequence[Array], tolerance: float) -> Ties: ...

    def submodule_outputs(self, arrays: Sequence[Array]) -> list[tuple[str, Array]]:
        """The first output that each submodule computes, in the order in which they finish."""
        return []


class OnnxReference(Reference):
    name = "the ONNX model on ONNX Runtime"

    def __init__(self, graph: Graph, signature: Signature) -> None:
        super().__init__(signature)
        self._graph = graph
        self.is_random = graph.is_random

    @cached_property
    def _session(self) -> CpuSession:
        return CpuSession(self._graph)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            results = self._session.run(arrays)
        except Error as error:
            raise ReferenceFailedError(str(error)) from error
        return [
            results[spec.name].astype(numpy_dtype(spec.dtype), copy=False) for spec in self._graph.engine_spec.outputs
        ]

    def ties(self, arrays: Sequence[Array], tolerance: float) -> Ties:
        return graph_ties(self._graph, arrays, tolerance)
