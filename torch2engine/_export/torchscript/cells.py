"""Recurrent cells in a form that exports once compiled. torch's own compile to operators that ONNX lacks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Cell(nn.Module):
    def __init__(self, cell: nn.RNNCellBase) -> None:
        super().__init__()
        self.training = False
        self.input_size, self.hidden_size = cell.input_size, cell.hidden_size
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
            self.register_parameter(name, getattr(cell, name))

    def gates(self, input: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        own: tuple[Tensor, Tensor] = (
            F.linear(input, self.weight_ih, self.bias_ih),  # type: ignore[arg-type]
            F.linear(hidden, self.weight_hh, self.bias_hh),  # type: ignore[arg-type]
        )
        return own

    def part(self, gates: Tensor, index: int) -> Tensor:
        return gates[:, index * self.hidden_size : (index + 1) * self.hidden_size]


class _GRUCell(_Cell):
    def forward(self, input: Tensor, hx: Tensor) -> Tensor:
        new, old = self.gates(input, hx)
        reset, update = torch.sigmoid(self.part(new + old, 0)), torch.sigmoid(self.part(new + old, 1))
        return (1 - update) * torch.tanh(self.part(new, 2) + reset * self.part(old, 2)) + update * hx


class _LSTMCell(_Cell):
    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        new, old = self.gates(input, hx[0])
        gates = new + old
        written = torch.sigmoid(self.part(gates, 0)) * torch.tanh(self.part(gates, 2))
        memory = torch.sigmoid(self.part(gates, 1)) * hx[1] + written
        return torch.sigmoid(self.part(gates, 3)) * torch.tanh(memory), memory


def swap_cells(model: nn.Module) -> None:
    """The stand-ins share the cells' parameters, under the same names. The caller puts the model back afterwards."""
    for module in list(model.modules()):
        for name, child in module._modules.items():
            if type(child) is nn.GRUCell:
                module._modules[name] = _GRUCell(child)
            elif type(child) is nn.LSTMCell:
                module._modules[name] = _LSTMCell(child)
