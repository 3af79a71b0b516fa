"""A call's arguments as the tensors that an engine takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._core.calls.call import Call
from ..._core.calls.signature import Signature
from .memory import from_numpy, is_tensor


def _is_feed(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray))


def input_tensors(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Tensor]:
    if not (signature.takes_feeds or signature.number_names):
        return signature.flatten(args, kwargs, is_tensor)
    leaves = signature.flatten(args, kwargs, _is_feed if signature.takes_feeds else is_tensor)
    return [leaf if is_tensor(leaf) else from_numpy(leaf) for leaf in leaves]


def autocast_state() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")
    )


def without_autocast(model: nn.Module, call: Call) -> Call:
    """Under autocast, earlier layers give a module 16-bit tensors. This casts them to the module's own type."""
    if not any(dtypes := autocast_state()):
        return call
    own = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    args, kwargs = tree_map_only(Tensor, lambda t: t.to(own) if t.dtype in dtypes else t, (call.args, call.kwargs))
    return Call(*args, **kwargs)
