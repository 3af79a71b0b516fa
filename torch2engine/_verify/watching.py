"""Watching the operators of a PyTorch run."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALONG_AN_AXIS = {"gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}
_ALONG_AN_AXIS |= {"index_fill", "index_reduce"}


@functools.cache
def _described(func: Any) -> tuple[str, list[str], dict[str, Any]]:
    parameters = func._schema.arguments
    defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
    return func._schema.name.partition("::")[2].rstrip("_"), [p.name for p in parameters], defaults


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """An operator's name, and its arguments by name with the defaults filled in."""
    name, parameters, defaults = _described(func)
    return name, {**defaults, **dict(zip(parameters, args, strict=False)), **kwargs}


def _check_range(index: Any, size: int, negative: bool = False) -> None:
    if isinstance(index, Tensor) and index.numel() and (index.max() >= size or index.min() < -size * negative):
        raise IndexError(f"an index is outside an axis of size {size}")


def _check_offsets(offsets: Tensor, count: int, ends_at_last: bool) -> None:
    """PyTorch trusts them, and can crash on the CPU too."""
    if offsets.numel() <= ends_at_last or offsets[0] != 0 or (offsets.diff() < 0).any() or offsets[-1] > count:
        raise IndexError(f"the offsets do not divide {count} indices into bags")
    if ends_at_last and offsets[-1] != count:
        raise IndexError(f"the last offset is not the number of indices, {count}")


class IndexGuard(TorchDispatchMode):
    """Raises where a synthetic input would index out of range. On a GPU that would end CUDA for the whole process.

    With `known_only`, it also refuses custom operators, whose inputs it cannot check.
    """

    def __init__(self, known_only: bool = False) -> None:
        super().__init__()
        self._known_only = known_only

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, given = named_arguments(func, args, kwargs or {})
        if self._known_only and func.namespace not in ("aten", "prim", "profiler", "torchvision"):
            raise NotImplementedError(f"{func} is a custom operator")
        if name in ("embedding", "embedding_renorm", "_embedding_bag", "_embedding_bag_forward_only"):
            _check_range(given["indices"], args[0].shape[0])
            if "offsets" in given:
                _check_offsets(given["offsets"], given["indices"].numel(), given["include_last_offset"])
        elif name in _ALONG_AN_AXIS and args[0].dim():
            _check_range(given["index"], args[0].shape[given["dim"]], negative=name == "index_fill")
        elif name in ("take", "put"):
            _check_range(given["index"], args[0].numel(), negative=True)
        elif name.startswith("nll_loss"):
            _check_range(given["target"][given["target"] != given["ignore_index"]], args[0].shape[args[0].dim() > 1])
        elif name.startswith("max_unpool"):
            _check_range(given["indices"], math.prod(given["output_size"]))
        elif name == "masked_scatter":
            _check_range(torch.broadcast_tensors(given["mask"], args[0])[0].sum(), given["source"].numel() + 1)
        elif name == "binary_cross_entropy" and not all(((each >= 0) & (each <= 1)).all() for each in args[:2]):
            raise ValueError("a probability is outside 0 to 1")
        elif name in ("index", "index_put", "_index_put_impl", "_unsafe_index"):
            axis = 0
            for index in given["indices"]:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                if not is_mask:
                    _check_range(index, args[0].shape[axis], negative=True)
                axis += index.dim() if is_mask else 1
        elif name == "_sparse_coo_tensor_with_dims_and_tensors":
            for index, size in zip(given["indices"], given["size"], strict=False):
                _check_range(index, size)
        elif "rois" in given:
            _check_range(given["rois"][:, 0], args[0].shape[0])
        elif name == "_assert_async" and not args[0].all():
            raise AssertionError(given.get("assert_msg", "an assertion failed"))
        elif name == "repeat_interleave":
            _check_range(given["repeats"], 2**31)
        return func(*args, **(kwargs or {}))
