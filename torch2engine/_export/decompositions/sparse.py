"""Sparse matrices, as dense ones. Neither ONNX nor TensorRT computes with sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .form import example_size, is_exporting, replaces

_MOST_ELEMENTS = 1 << 26


def _require_small(name: str, shape: Sequence[Any]) -> None:
    if (sizes := torch.Size(map(example_size, shape))).numel() > _MOST_ELEMENTS:
        raise ValueError(
            f"{name}, of shape {tuple(sizes)}, is too large to make dense. Multiply with index_select and index_add"
        )


def make_dense(model: nn.Module) -> None:
    """Each sparse tensor of the model becomes a dense constant. The caller puts the model back afterwards."""
    for module in model.modules():
        tables: list[dict[str, Any]] = [vars(module), module._buffers, module._parameters]
        for table in tables:
            for name, value in list(table.items()):
                if isinstance(value, Tensor) and "sparse" in str(value.layout):
                    _require_small(f"the sparse tensor {name!r}", value.shape)
                    del table[name]
                    vars(module)[name] = value.detach().to_dense()


@replaces(torch.sparse_coo_tensor)
def from_coordinates(indices: Any, values: Any, size: Sequence[Any], *, dtype: Any = None, **_: Any) -> Any:
    if not (is_exporting() and isinstance(indices, Tensor) and isinstance(values, Tensor) and values.dim() == 1):
        return NotImplemented
    _require_small("a sparse tensor", size)
    places, count = indices[0], size[0]
    for axis in range(1, len(size)):
        places, count = places * size[axis] + indices[axis], count * size[axis]
    values = values.to(dtype or values.dtype)
    return values.new_zeros(count).scatter_add(0, places.long(), values).reshape(*size)


@replaces(torch.sparse.mm, torch.spmm)
def product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


@replaces(torch.sparse.addmm)
def added_product(input: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(input, left, right, beta=beta, alpha=alpha)


@replaces(Tensor.coalesce, Tensor.to_dense, Tensor.to_sparse, Tensor.to_sparse_csr, Tensor.to_sparse_csc)
def in_another_layout(input: Tensor) -> Any:
    return input if input.layout == torch.strided else NotImplemented
