"""Every change to the whole process that tracing needs."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..decomposing import Decomposing, patched, scopes_of
from ..stand_ins import length
from . import numbers
from .functions import opaque_forwards
from .tracing import GuardRecorder


@contextmanager
def process_wide_patches(
    model: nn.Module, mode: Decomposing, readers: Iterable[dict[str, Any]], recorder: GuardRecorder
) -> Iterator[None]:
    """Adds `Tensor.__round__`, and replaces `Tensor.__hash__`, and `len` and the decomposed functions in the model.

    In `readers`, the globals of some modules, `int` and its like are replaced too.
    """
    patches = [
        (scope, "len", length)
        for scope in scopes_of(model)
        if "len" not in scope and str(scope.get("__name__")).partition(".")[0] != "torch"
    ]
    patches += [(scope, name, value) for scope in readers for name, value in numbers.stand_ins(scope).items()]
    patches += mode.plain_function_patches(model)
    patches += [(vars(F), "scaled_dot_product_attention", _attention)]
    with (
        patched(patches),
        opaque_forwards(),
        mock.patch.object(Tensor, "__round__", numbers.to_nearest, create=True),
        mock.patch.object(Tensor, "__hash__", lambda tensor: recorder.hash_of(tensor, sys._getframe(1))),
    ):
        yield


def _attention(*args: Any, **kwargs: Any) -> Any:
    """While tracing, `is_causal=length > 1` is a tensor, which torch refuses before any decomposition sees it."""
    if "is_causal" in kwargs and torch.jit.is_tracing():
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    return torch._C._nn.scaled_dot_product_attention(*args, **kwargs)


def single_trace() -> AbstractContextManager[Any]:
    """Stops torch from tracing a quantized model beforehand for its own ONNX forms, which `quantized.py` replaces."""
    return mock.patch("torch.onnx._internal.torchscript_exporter.utils._pre_trace_quant_model", lambda model, _: model)


@contextmanager
def safe_reshapes() -> Iterator[None]:
    """Keeps torch's shape inference from dividing by zero in the reshape of an empty tensor, which ends the process.

    In ONNX, a size of 0 copies the input's size, unless it is marked as meant. It is meant in the model's own reshapes,
    and in an assignment to a slice. Below opset 14, and where torch copies sizes, the export fails instead.
    """
    helpers: Any = importlib.import_module("torch.onnx._internal.torchscript_exporter.symbolic_helper")
    own = helpers._reshape_helper

    def constant_sizes(shape: Any) -> list[int]:
        if helpers._is_packed_list(shape):
            sizes = [helpers._maybe_get_const(each, "i") for each in helpers._unpack_list(shape)]
        else:
            sizes = helpers._maybe_get_const(shape, "is")
        return [] if helpers._is_value(sizes) else [size for size in sizes if not helpers._is_value(size)]

    def reshape(graph: Any, data: Any, shape: Any, allowzero: int = 0) -> Any:
        caller, has_zero = sys._getframe(1).f_code.co_name, False
        if 0 in (helpers._get_tensor_sizes(data) or ()):
            has_zero = -1 not in constant_sizes(shape) if caller == "reshape" else 0 in constant_sizes(shape)
        if graph.opset >= 14 and (caller == "index_put" or (has_zero and caller == "reshape")):
            return own(graph, data, shape, 1)
        if has_zero and not allowzero:
            raise RuntimeError(f"The TorchScript exporter cannot write {caller} for an empty tensor.")
        return own(graph, data, shape, allowzero)

    with mock.patch.object(helpers, "_reshape_helper", reshape):
        yield
