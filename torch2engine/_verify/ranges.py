"""Watching a PyTorch run for reduced precision: recording the ranges of its values, and simulating the rounding."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core.graph.origin import Origin, user_location
from .._core.graph.ranges import OPERAND, Place, RecordedRanges
from .watching import named_arguments

_MATMULS = ("mm", "bmm", "mv", "dot", "addmm", "addmv", "addbmm", "baddbmm")
# The ONNX operators that give an ATen operator's result, where they do not have its name.
_AS_ONNX = {
    **dict.fromkeys(_MATMULS, ("matmul", "gemm", "einsum")),
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm"), ("matmul", "gemm", "einsum", "add")),
    **dict.fromkeys(("_softmax", "_safe_softmax"), ("softmax",)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "hardtanh"), ("clip",)),
    "convolution": ("conv", "convtranspose"),
    "rsub": ("sub",),
    "native_layer_norm": ("layernormalization",),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), ("batchnormalization",)),
    "mean": ("reducemean",),
    "sum": ("reducesum",),
    **{name: (name,) for name in ("add", "sub", "mul", "div", "neg", "abs", "pow", "relu", "sigmoid", "tanh", "gelu")},
}
_BY_PREFIX = {
    "upsample": "resize",
    "grid_sampler": "gridsample",
    "avg_pool": "averagepool",
    "deform_conv": "deformconv",
}
_UNINITIALIZED = ("empty", "new_empty", "resize")
_CALL_CODE = nn.Module._call_impl.__code__


class _NoFastPath(TorchFunctionMode):
    """Under any function mode, torch's transformer layers run operator by operator, as they do for an exporter."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _Watch(TorchDispatchMode):
    """Knows which submodule and line of the model each operator comes from, as the exporters do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._paths: dict[int, list[str]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            self._paths.setdefault(id(module), []).append(path)
        self._has_fast_path = any(isinstance(module, nn.MultiheadAttention) for module in model.modules())
        # On its fast path, an encoder gives zeros at the padded positions.
        self.changes_result = any(getattr(module, "use_nested_tensor", False) for module in model.modules())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _NoFastPath() if self._has_fast_path else contextlib.nullcontext(), self:
            yield

    def origins(self) -> list[Origin]:
        """Of the operator that is running. A submodule that the model holds twice has two."""
        frame: Any = sys._getframe()
        paths, location = None, ""
        while frame is not None and not (paths and location):
            if frame.f_code is _CALL_CODE:
                paths = paths or self._paths.get(id(frame.f_locals["self"]))
            location = location or _location(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return [Origin(path, location) for path in paths or [""]]

    def unfused_attention(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Computes a fused attention operator step by step, under this mode, which would not see its scores."""
        given = named_arguments(func, args, kwargs)[1]
        mask, is_grouped = given.get("attn_mask", given.get("attn_bias")), args[0].shape[-3] != args[1].shape[-3]
        with self:
            return torch.ops.aten._scaled_dot_product_attention_math.default.decompose(
                *args[:3], mask, 0.0, given["is_causal"], scale=given["scale"], enable_gqa=is_grouped
            )[0]


@functools.lru_cache(1 << 14)
def _location(file: str, line: int) -> str:
    return user_location([(file, line)])


def _name(func: Any) -> str:
    return func._schema.name.partition("::")[2].rstrip("_")


@functools.cache
def _as_onnx(name: str) -> Sequence[str]:
    similar = (operator for start, operator in _BY_PREFIX.items() if name.lstrip("_").startswith(start))
    return _AS_ONNX.get(name) or (next(similar, name.replace("_", "")),)


def _is_fused_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product") and not name.endswith("_math")


def _is_dense_float(value: Any) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return dense and value.is_floating_point()


class RangeRecorder(_Watch):
    """Notes the absolute maximum of each result. The infinities that masks write do not count."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._maxima: list[tuple[list[Place], Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        if func.is_view or name.startswith(_UNINITIALIZED):
            return func(*args, **kwargs)
        origins = self.origins()
        if _is_fused_attention(name):
            try:
                self.unfused_attention(func, args, kwargs)
            except torch.OutOfMemoryError:  # The scores stay unseen, so they must stay in float32.
                self._maxima.append((_places(origins, ("matmul",)), torch.tensor(math.inf)))
        elif name not in _AS_ONNX:  # It becomes several nodes, whose results may be as large as its operands.
            for operand in tree_leaves(args):
                if not isinstance(operand, nn.Parameter):
                    self._note(_places(origins, (OPERAND,)), operand)
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        self._note(_places(origins, _as_onnx(name)), first)
        return result

    def _note(self, places: list[Place], value: Any) -> None:
        if _is_dense_float(value):  # It stays on its device, so that the run does not wait for each operator.
            self._maxima.append((places, value.nan_to_num(0, 0, 0).abs_().max() if value.numel() else torch.zeros(())))

    def add_to(self, ranges: RecordedRanges) -> None:
        seen = ((places, maximum.item()) for places, maximum in self._maxima)
        ranges.add_run((place, maximum) for places, maximum in seen for place in places)


def _places(origins: Sequence[Origin], operators: Sequence[str | None]) -> list[Place]:
    return [(origin.submodule, origin.location, operator) for origin in origins for operator in operators]


class RoundingSimulator(_Watch):
    """Rounds the operands and results of matmuls and convolutions, as an engine in reduced precision does.

    `dtype` is "float16", "bfloat16" or "tf32". With `only`, the operators from other origins stay exact.
    Each result is also off by up to `noise` of itself, which stands for the error of accumulating in that type.
    """

    def __init__(self, model: nn.Module, dtype: str, only: Container[Origin] | None, noise: float = 0) -> None:
        super().__init__(model)
        self._dtype, self._only, self._noise = dtype, only, noise

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        is_compute_op = name in (*_MATMULS, "convolution") or "rnn" in name or _is_fused_attention(name)
        if not is_compute_op or func._schema.is_mutable or not self._is_chosen():
            return func(*args, **kwargs)
        if _is_fused_attention(name):
            return (self.unfused_attention(func, args, kwargs), *func(*args, **kwargs)[1:])
        result = func(*tree_map_only(Tensor, self._rounded, args), **kwargs)
        if self._noise and isinstance(result, Tensor) and _is_dense_float(result) and result.dtype == torch.float32:
            # The lowest bits are as good as random, and drawing numbers would make the model count as a random one.
            result = result * (1 + self._noise * ((result.view(torch.int32) & 255) / 127.5 - 1))
        return result if self._dtype == "tf32" else tree_map_only(Tensor, self._rounded, result)

    def _is_chosen(self) -> bool:
        only = self._only  # An exporter that compiles the source gives no lines.
        return only is None or any(each in only or Origin(each.submodule) in only for each in self.origins())

    def _rounded(self, tensor: Tensor) -> Tensor:
        if not _is_dense_float(tensor):
            return tensor
        if self._dtype != "tf32":
            return tensor.to(getattr(torch, self._dtype)).to(tensor.dtype)
        bits = tensor.float().view(torch.int32)  # TF32 drops the last 13 bits.
        return ((bits + (1 << 12)) & -(1 << 13)).view(torch.float32).to(tensor.dtype)
