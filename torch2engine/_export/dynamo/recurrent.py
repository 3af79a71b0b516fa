"""Recurrent layers as one ONNX node each, packed sequences included.

torch.export unrolls them to the example's length, and cannot trace a packed sequence at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from ..decomposing import Patch
from ..decompositions.form import Decomposition, replaces
from .operators import define, op

# For each of ONNX's gates, its place among torch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
_PACKING = "_t2e_packing"


def _layer(kind: str, steps: Tensor, state: list[Tensor], weights: list[Tensor], lengths: Tensor | None) -> Any:
    directions = state[0].shape[0]
    options = (weights, len(weights) == 4 * directions, 1, 0.0, False, directions == 2)
    if lengths is None:
        return list(getattr(torch, kind)(steps, state if kind == "lstm" else state[0], *options, False))
    packed = rnn.pack_padded_sequence(steps, lengths.cpu(), enforce_sorted=False)
    state = [each[:, packed.sorted_indices] for each in state]
    data, *last = getattr(torch, kind)(packed.data, packed.batch_sizes, state if kind == "lstm" else state[0], *options)
    outputs = rnn.pad_packed_sequence(packed._replace(data=data), total_length=steps.shape[0])[0]
    return [outputs, *(each[:, packed.unsorted_indices] for each in last)]


def _layer_shapes(kind: str, steps: Tensor, state: list[Tensor], weights: Any, lengths: Any) -> list[Tensor]:
    directions, _, width = state[0].shape
    return [steps.new_empty((*steps.shape[:2], directions * width)), *(each.new_empty(each.shape) for each in state)]


def _layer_in_onnx(kind: str, steps: Any, state: Any, weights: Any, lengths: Any) -> list[Any]:
    directions, _, width = state[0].shape
    rows = op.Constant(value_ints=[gate * width + row for gate in _GATES[kind] for row in range(width)])
    each = len(weights) // directions
    from_input, from_hidden, *biases = (
        op.Concat(*(op.Unsqueeze(op.Gather(weight, rows), [0]) for weight in weights[index::each]), axis=0)
        for index in range(each)
    )
    operands = (
        *(steps, from_input, from_hidden, op.Concat(*biases, axis=1) if biases else None),
        *(None if lengths is None else op.Cast(lengths, to=ir.DataType.INT32), *state),
    )
    options = {"hidden_size": width, "direction": "bidirectional" if directions == 2 else "forward"}
    if kind == "lstm":
        outputs, *last = op.LSTM(*operands, **options)
    elif kind == "gru":
        outputs, *last = op.GRU(*operands, linear_before_reset=1, **options)
    else:
        outputs, *last = op.RNN(*operands, activations=[kind.removeprefix("rnn_").title()] * directions, **options)
    return [op.Reshape(op.Transpose(outputs, perm=[0, 2, 1, 3]), [0, 0, directions * width]), *last]


_recurrent_layer = define(
    "recurrent_layer(str kind, Tensor steps, Tensor[] state, Tensor[] weights, Tensor? lengths) -> Tensor[]",
    _layer,
    _layer_shapes,
    _layer_in_onnx,
)


@dataclass
class _Packing:
    """Kept on a packed sequence's `batch_sizes`. `padded` has the padded form of each `data` that was made here."""

    lengths: Tensor
    inside: Tensor
    padded: list[tuple[Tensor, int, Tensor]]

    def pack(self, steps: Tensor) -> Tensor:
        data = steps[self.inside]
        self.padded.append((data, data._version, steps.clone()))
        return data

    def pad(self, data: Tensor) -> Tensor:
        """Where the layers follow each other directly, nothing reads the packed form, and it leaves the graph."""
        for known, version, steps in self.padded:
            if known is data and version == data._version:
                return steps
        rows = (self.inside.reshape(-1).long().cumsum(0) - 1).clamp(min=0)
        return data[rows.reshape(self.inside.shape)]


@replaces(torch._pack_padded_sequence)
def pack_padded_sequence(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    steps, lengths = input.transpose(0, 1) if batch_first else input, lengths.to(input.device)
    torch._check(lengths.shape[0] == steps.shape[1])
    inside = torch.arange(steps.shape[0], device=input.device)[:, None] < lengths
    packing, counts = _Packing(lengths, inside, []), inside.sum(1).cpu()
    batch_sizes = counts[counts > 0]
    setattr(batch_sizes, _PACKING, packing)
    return packing.pack(steps), batch_sizes


@replaces(Tensor.__getitem__)
def batch_size(input: Tensor, index: Any) -> Any:
    """The first of `batch_sizes`, which the layers read, is known without the data."""
    packing = getattr(input, _PACKING, None) if isinstance(index, int) and index == 0 else None
    return NotImplemented if packing is None else packing.lengths.shape[0]


@replaces(rnn.pad_packed_sequence)
def pad_packed_sequence(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> Any:
    if (packing := getattr(sequence.batch_sizes, _PACKING, None)) is None:
        return NotImplemented
    padded, lengths = packing.pad(sequence.data), packing.lengths
    places = torch.arange(lengths.max().item() if total_length is None else total_length, device=padded.device)
    padded, beyond = padded[places.clamp(max=padded.shape[0] - 1)], places[:, None] >= lengths
    padded = padded.masked_fill(beyond.reshape(*beyond.shape, *[1] * (padded.dim() - 2)), padding_value)
    if sequence.unsorted_indices is not None:
        padded, lengths = padded[:, sequence.unsorted_indices], lengths[sequence.unsorted_indices]
    return (padded.transpose(0, 1) if batch_first else padded), lengths.cpu()


def _layers(kind: str, steps: Tensor, hx: Any, weights: Sequence[Tensor], count: int, lengths: Tensor | None) -> Any:
    state = list(hx) if kind == "lstm" else [hx]
    directions, each, last = state[0].shape[0] // count, len(weights) // count, []
    for layer in range(count):
        first = [part[layer * directions : (layer + 1) * directions] for part in state]
        steps, *final = _recurrent_layer(kind, steps, first, list(weights[layer * each :][:each]), lengths)
        last.append(final)
    return steps, *(torch.cat(parts) for parts in zip(*last, strict=True))


def _recurrent(kind: str) -> Decomposition:
    def apply(input: Tensor, *args: Any) -> Any:
        packing = getattr(args[0], _PACKING, None)
        if isinstance(args[3], bool) and packing is None:  # A sequence that was packed elsewhere.
            return NotImplemented
        hx, weights, _, count, dropout, train, _, *batch_first = args[packing is not None :]
        if (dropout and train) or (kind == "lstm" and hx[0].shape[2] != hx[1].shape[2]):
            raise NotImplementedError("a recurrent layer with active dropout, or a packed one with a projection")
        if packing is not None:
            outputs, *last = _layers(kind, packing.pad(input), hx, weights, count, packing.lengths)
            return packing.pack(outputs), *last
        outputs, *last = _layers(kind, input.transpose(0, 1) if batch_first[0] else input, hx, weights, count, None)
        return outputs.transpose(0, 1) if batch_first[0] else outputs, *last

    return replaces(getattr(torch, kind))(apply)


LAYERS = [_recurrent(kind) for kind in _GATES]


def layer_patches(model: nn.Module) -> list[Patch]:
    """Skips the layers' test of their arguments, which freezes a packed batch's size. The example has passed it."""
    layers = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    return [(vars(layer), "check_forward_args", lambda *args: None) for layer in layers]
