"""What the TorchScript exporter lacks or gets wrong in bit operations, assertions and packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...decompositions.form import Decomposition, both, replaces
from .operators import onnx_operator


def _bitwise(name: str) -> Decomposition:
    def apply(input: Tensor, other: Any) -> Any:
        dtype = torch.result_type(input, other)
        if dtype == torch.bool:
            return getattr(torch, f"logical_{name}")(input, torch.as_tensor(other, device=input.device))
        left, right = (torch.as_tensor(value, device=input.device).to(dtype) for value in (input, other))
        return onnx_operator(
            f"Bitwise{name.title()}", lambda: getattr(torch, f"bitwise_{name}")(left, right), left, right
        )

    return replaces(*both(f"bitwise_{name}", f"__{name}__", f"__r{name}__"))(apply)


def _bitwise_in_place(name: str) -> Decomposition:
    def apply(input: Tensor, other: Any) -> Tensor:
        return input.copy_(getattr(input, f"bitwise_{name}")(other))

    return replaces(*both(f"bitwise_{name}_", f"__i{name}__"))(apply)


BITWISE = [form(name) for form in (_bitwise, _bitwise_in_place) for name in ("and", "or", "xor")]


@replaces(*both("bitwise_not", "__invert__"))
def bitwise_not(input: Tensor) -> Tensor:
    return input.logical_not() if input.dtype == torch.bool else onnx_operator("BitwiseNot", input.bitwise_not, input)


@replaces(torch._assert, torch._assert_async)
def assertion(condition: Any, message: str = "") -> None:
    """Testing it in Python makes it one of the graph's guards."""
    if not condition:
        raise AssertionError(message)


@replaces("torch._check_with", "torch._check_tensor_all_with")
def check(error_type: type[Exception], cond: Any, message: Any = None) -> None:
    if not (cond.all() if isinstance(cond, Tensor) and cond.dim() else cond):
        raise error_type(message() if callable(message) else message)


@replaces(torch.nn.utils.rnn.pad_packed_sequence)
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
