"""What the TorchScript exporter lacks or gets wrong in integer arithmetic, assertions and recurrent layers."""

from __future__ import annotations

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import Decomposition, both, onnx_operator, replaces


def _bitwise(name: str) -> Decomposition:
    def apply(input: Tensor, other: Any) -> Any:
        dtype = torch.result_type(input, other)
        if dtype == torch.bool:
            return getattr(torch, f"logical_{name}")(input, torch.as_tensor(other, device=input.device))
        left, right = (torch.as_tensor(value, device=input.device).to(dtype) for value in (input, other))
        return onnx_operator(
            f"Bitwise{name.title()}", lambda: getattr(torch, f"bitwise_{name}")(left, right), left, right
        )

    return replaces(*both(f"bitwise_{name}", f"__{name}__", f"__r{name}__"), only_torchscript=True)(apply)


BITWISE = [_bitwise(name) for name in ("and", "or", "xor")]


@replaces(*both("bitwise_not", "__invert__"), only_torchscript=True)
def bitwise_not(input: Tensor) -> Tensor:
    return input.logical_not() if input.dtype == torch.bool else onnx_operator("BitwiseNot", input.bitwise_not, input)


def _power_of_two(exponent: Any, like: Tensor) -> Any:
    if not isinstance(exponent, Tensor):
        return 2**exponent
    return torch.tensor([2**bit for bit in range(63)], device=like.device)[exponent.long()]


@replaces(*both("bitwise_right_shift", "__rshift__"))
def shift_right(input: Tensor, other: Any) -> Tensor:
    return input.long().div(_power_of_two(other, input), rounding_mode="floor").to(torch.result_type(input, other))


@replaces(*both("bitwise_left_shift", "__lshift__"))
def shift_left(input: Tensor, other: Any) -> Tensor:
    return (input.long() * _power_of_two(other, input)).to(torch.result_type(input, other))


@replaces(torch._assert, torch._assert_async, only_torchscript=True)
def assertion(condition: Any, message: str = "") -> None:
    """Testing it in Python makes it one of the graph's checks."""
    if not condition:
        raise AssertionError(message)


@replaces(*both("_is_all_true"))
def all_true(input: Tensor) -> Tensor:
    """With this, torch.distributions validates its arguments."""
    return input.all()


@replaces("torch._check_with", "torch._check_tensor_all_with", only_torchscript=True)
def check(error_type: type[Exception], cond: Any, message: Any = None) -> None:
    if not (cond.all() if isinstance(cond, Tensor) and cond.dim() else cond):
        raise error_type(message() if callable(message) else message)


@replaces(F.multi_head_attention_forward, only_torchscript=True)
def attention(*args: Any, **kwargs: Any) -> Any:
    """torch's own code, but with its calls open to decomposition instead of hidden behind this one."""
    function = F.multi_head_attention_forward
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)(*args, **kwargs)


@replaces(F.scaled_dot_product_attention, only_torchscript=True)
def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """The exporter's own form turns a half-precision model into float32 from its first mask on."""
    if dropout_p:
        return NotImplemented
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.transpose(-1, -2)
    zero, hidden = (torch.tensor(number, dtype=query.dtype, device=query.device) for number in (0.0, -torch.inf))
    if is_causal:
        rows, columns = (torch.arange(each.shape[-2], device=query.device) for each in (query, key))
        scores = scores + torch.where(rows[:, None] < columns, hidden, zero)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    # A query that may see nothing gives zeros. It is let see everything, so that the softmax stays finite.
    if attn_mask.dtype == torch.bool:
        sees = attn_mask.any(-1, keepdim=True)
        bias = torch.where(sees & ~attn_mask, hidden, zero)
    else:
        sees = (attn_mask > -torch.inf).any(-1, keepdim=True)
        lowest = torch.finfo(query.dtype).min / 2  # With room to add a score.
        bias = attn_mask.clamp(min=lowest).to(query.dtype)
    return ((scores + bias).softmax(-1) @ value) * sees.to(query.dtype)


@replaces(torch.nn.utils.rnn.pad_packed_sequence, only_torchscript=True)
def pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> Any:
    """The exporter would give the input's length, not the longest sequence's, and would always pad with 0."""
    padded, lengths = torch.nn.utils.rnn.pad_packed_sequence(sequence)
    lengths = lengths.to(torch.int32).to(torch.int64)  # The exporter takes them for int64, and gives int32.
    steps = lengths.max() if total_length is None else total_length
    if total_length is not None:
        padded = torch.cat([padded, padded.new_zeros((steps, *padded.shape[1:]))])
    beyond = torch.arange(steps, device=padded.device)[:, None] >= lengths.to(padded.device)
    padded = padded[:steps].masked_fill(beyond.reshape(*beyond.shape, *[1] * (padded.dim() - 2)), padding_value)
    return (padded.transpose(0, 1) if batch_first else padded), lengths
