"""Finding the ties in a PyTorch run, following them to its outputs, and running again with one of them turned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .._core.arrays import DTYPES, Array
from .._runtime.pytorch.memory import dtype_name, from_numpy, to_numpy
from .ties import Key, Step, Ties
from .watching import named_arguments

_EXTREMES = {"argmax": True, "max": True, "argmin": False, "min": False}
_COMPARISONS = ("gt", "ge", "lt", "le")
_ROUNDINGS: dict[str, Step] = {"round": np.round, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _chooses(name: str, given: dict[str, Any], operand: Any) -> bool:
    if not (isinstance(operand, Tensor) and _is_dense(operand) and dtype_name(operand) in DTYPES):
        return False
    if name == "_to_copy":
        target = given.get("dtype") or operand.dtype
        return operand.is_floating_point() and not (target.is_floating_point or target.is_complex)
    if name == "sort":
        return operand.is_floating_point() or not given.get("stable")
    if name in _ROUNDINGS:
        return operand.is_floating_point() and not given.get("decimals")
    return name in ("topk", "nms", *_COMPARISONS) or (name in _EXTREMES and "dim" in given)


def _chosen(result: Any) -> Tensor:
    """The indices, where an operator gives values too."""
    return result if isinstance(result, Tensor) else result[1]


def _copied(value: Any) -> Array:
    return np.array(to_numpy(value) if isinstance(value, Tensor) else value)


class TieWatch(TorchDispatchMode):
    """Adds each choice to `ties`, and notes for each tensor's storage which of them it derives from."""

    def __init__(self, ties: Ties) -> None:
        super().__init__()
        self._ties, self._count = ties, 0
        self._behind = WeakIdKeyDictionary()
        self._in_python = 0  # An integer that Python has read may index or size anything that follows.

    def behind(self, tensor: Tensor) -> int:
        return self._behind.get(_owner(tensor), 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, bits = kwargs or {}, self._in_python
        name, given = named_arguments(func, args, kwargs)
        for operand in _tensors((args, kwargs)):
            bits |= self.behind(operand)
        values = _copied(args[0]) if args and _chooses(name, given, args[0]) else None  # It may be written in place.
        result = func(*args, **kwargs)
        if values is not None:
            self._count += 1
            bits |= self._add(name, given, values, _copied(_chosen(result)))
        if name == "_local_scalar_dense" and type(result) is int:
            self._in_python = bits
        for tensor in _tensors(result) if bits else ():
            self._behind[_owner(tensor)] = self.behind(tensor) | bits
        return result

    def _add(self, name: str, given: dict[str, Any], values: Array, result: Array) -> int:
        ties, key = self._ties, self._count
        if name == "nms":
            scores = _copied(given["scores"])
            return ties.add_suppression(key, values, scores, scores[result], given["iou_threshold"])
        if name in _COMPARISONS:
            return ties.add_comparison(key, values, _copied(given["other"]), result)
        if name == "_to_copy" and result.dtype == bool:
            return ties.add_comparison(key, values, np.zeros(()), result)
        if name in _ROUNDINGS or name == "_to_copy":
            return ties.add_rounding(key, values, _ROUNDINGS.get(name, np.trunc), result)
        largest = _EXTREMES.get(name, bool(given.get("largest") or given.get("descending")))
        values = values.reshape(-1) if given["dim"] is None else values
        return ties.add_ranking(key, values, result, given["dim"] or 0, largest)


class TieTurner(TorchDispatchMode):
    """Replaces the result of one choice, which `key` names as `TieWatch` did."""

    def __init__(self, key: Key, replacement: Array) -> None:
        super().__init__()
        self._key, self._replacement, self._count = key, replacement, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, given = named_arguments(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if args and _chooses(name, given, args[0]):
            self._count += 1
            if self._count == self._key:
                _chosen(result).copy_(from_numpy(self._replacement).reshape(_chosen(result).shape))
        return result


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _owner(tensor: Tensor) -> Any:
    """Views share a storage, so that a write through one reaches the others."""
    return tensor.untyped_storage() if _is_dense(tensor) else tensor
