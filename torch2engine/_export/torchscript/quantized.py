"""Tracing a model whose layers PyTorch has converted to int8.

Quantized tensors stay out of the trace. Each has a float tensor of the same values in it, which goes through the float
form of each operator, and is then rounded to the scale that the real result has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..decompositions.form import key_of, untraced

_TWIN = "_t2e_dequantized"
_ABOUT_THE_TYPE = {"is_quantized", "dtype", "q_scale", "q_zero_point", "qscheme", "_version"}


def _unpacked(packed: Any) -> tuple[Tensor, Tensor | None]:
    with untraced():
        weight, bias = packed.unpack() if packed._has_method("unpack") else torch.ops.quantized.linear_unpack(packed)
        return weight.dequantize(), None if bias is None else bias.detach().clone()


def _linear(x: Tensor, packed: Any, *_: Any) -> Tensor:
    return F.linear(x, *_unpacked(packed))


def _convolution(x: Tensor, packed: Any, *_: Any) -> Tensor:
    weight, bias = _unpacked(packed)
    rank = x.dim() - 2
    with untraced():
        transposed, groups = packed.transpose(), packed.groups()
        names = ("stride", "padding", "dilation", *["output_padding"] * transposed)
        options = {name: getattr(packed, name)()[-rank:] for name in names}
        weight = weight.squeeze(2) if weight.dim() > x.dim() else weight  # A 1-D convolution is packed as a 2-D one.
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    return function(x, weight, bias, groups=groups, **options)  # type: ignore[no-any-return]


def _over_own_range(x: Tensor, reduce_range: bool) -> Tensor:
    reduce_range = reduce_range and torch.backends.quantized.engine != "qnnpack"  # Its kernel ignores the flag.
    steps, low, high = 127 if reduce_range else 255, x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / steps, 0.1)
    zero_point = torch.round(-low / scale).to(torch.int32)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, 0, 255)


def _dynamic_linear(x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    return _linear(_over_own_range(x, reduce_range), packed)


def _recurrent(name: str, x: Tensor, state: Any, cells: Any, has_bias: bool, *rest: Any, **options: Any) -> Any:
    """A float layer with the rounded weights and input. TensorRT's cannot round the state at each step."""
    if not isinstance(has_bias, bool):
        raise ValueError(f"{name} of a packed sequence has no ONNX form. Leave this layer out of the quantization")
    with untraced():
        forms = [cell.__getstate__()[0] for cell in cells]
    weights = []
    for form in forms:
        weights_of_cell, biases = zip(*map(_unpacked, form[4]), strict=True)
        weights += [*weights_of_cell, *biases * has_bias]
    x = x if "fp16" in forms[0][0] else _over_own_range(x, reduce_range=True)
    return getattr(torch, name.removeprefix("quantized_"))(x, state, weights, has_bias, *rest)


def _embedding(packed: Any, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    with untraced():
        table = torch.ops.quantized.embedding_bag_unpack(packed).dequantize()
    return F.embedding(indices, table)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, *_: Any) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _leading(function: Callable[..., Tensor], count: int) -> Callable[..., Tensor]:
    """The function of the first arguments. The others are the result's scale and zero point."""
    return lambda *args, **_: function(*args[:count])


_FLOAT_FORMS: dict[str, Callable[..., Tensor]] = {
    **{f"conv{kind}{rank}d": _convolution for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **{f"batch_norm{suffix}": _batch_norm for suffix in ("", "1d", "2d", "3d")},
    **dict.fromkeys(("add", "add_scalar"), _leading(torch.add, 2)),
    **dict.fromkeys(("mul", "mul_scalar"), _leading(torch.mul, 2)),
    **dict.fromkeys(("linear", "linear_dynamic_fp16"), _linear),
    **dict.fromkeys(("embedding_byte", "embedding_4bit"), _embedding),
    "linear_dynamic": _dynamic_linear,
    "cat": lambda tensors, dim=0, *_, **__: torch.cat(tensors, dim),
    "matmul": _leading(torch.matmul, 2),
    "relu6": _leading(F.relu6, 1),
    "hardswish": _leading(F.hardswish, 1),
    "sigmoid": _leading(torch.sigmoid, 1),
    "softmax": _leading(torch.softmax, 2),
    "leaky_relu": _leading(F.leaky_relu, 2),
    "elu": lambda x, _scale, _zero_point, alpha=1.0: F.elu(x, alpha),
    "layer_norm": lambda x, shape, weight, bias, eps, *_, **__: F.layer_norm(x, shape, weight, bias, eps),
    "group_norm": _leading(F.group_norm, 5),
    "instance_norm": lambda x, weight, bias, eps, *_: F.instance_norm(x, weight=weight, bias=bias, eps=eps),
}


def _float_form(operator: str) -> Callable[..., Tensor]:
    plain = operator.replace("_relu", "") if operator not in _FLOAT_FORMS else operator
    if plain not in _FLOAT_FORMS:
        raise ValueError(f"quantized::{operator} has no ONNX form. Leave this layer out of the quantization")
    form = _FLOAT_FORMS[plain]
    return form if plain == operator else lambda *args, **kwargs: form(*args, **kwargs).relu()


def _twin(tensor: Tensor) -> Tensor:
    """One that no operator made is a constant of the model."""
    with untraced():
        if not tensor.is_quantized:
            return tensor
        return getattr(tensor, _TWIN) if hasattr(tensor, _TWIN) else tensor.dequantize()  # type: ignore[no-any-return]


def _paired(real: Tensor, traced: Tensor) -> Tensor:
    with untraced():
        if not real.is_quantized:
            return traced
        limits, scale, zero_point = torch.iinfo(real.dtype), real.q_scale(), real.q_zero_point()
    setattr(real, _TWIN, torch.fake_quantize_per_tensor_affine(traced, scale, zero_point, limits.min, limits.max))
    return real


class QuantizedTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(getattr(func, "__self__", None) if func.__name__ == "__get__" else func, "__name__", "")
        namespace, _, operator = str(key_of(func)).partition("::")
        with torch._C.DisableTorchFunction():
            has_one = any(isinstance(leaf, Tensor) and leaf.is_quantized for leaf in tree_leaves((args, kwargs)))
        if name in ("quantized_lstm", "quantized_gru") and torch.jit.is_tracing():
            return _recurrent(name, *args, **kwargs)
        if not (has_one or namespace == "quantized" or name == "quantize_per_tensor") or not torch.jit.is_tracing():
            return func(*args, **kwargs)
        if name in ("int_repr", "__setitem__"):
            raise ValueError(f"{name} of a quantized tensor has no ONNX form. Dequantize the tensor first")
        plain_args, plain_kwargs = tree_map_only(Tensor, _twin, (args, kwargs))
        with untraced():
            real = func(*args, **kwargs)
        if name in _ABOUT_THE_TYPE or "unpack" in operator:
            return real
        form = _float_form(operator) if namespace == "quantized" else func
        form = _leading(Tensor.clone, 1) if name in ("quantize_per_tensor", "dequantize") else form
        traced = form(*plain_args, **plain_kwargs)
        if isinstance(real, Tensor):
            return _paired(real, traced)
        if isinstance(real, (tuple, list)) and any(isinstance(each, Tensor) for each in real):
            return type(real)(list(map(_paired, real, traced)))
        return traced
