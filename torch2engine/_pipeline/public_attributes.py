"""The attributes of a model that its converted module can answer for, such as `config` or `names`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn

from .._core.storage.attributes import talks
from .._export.quiet import quiet
from .._runtime.pytorch.model_state import preserve_state
from .._verify.state_values import leaves


def public_attributes(model: nn.Module) -> dict[str, Any]:
    """Those that hold no tensor, no module and no code, and the `dtype` of the weights."""
    of_classes = (name for base in type(model).__mro__ if base is not nn.Module for name in vars(base))
    found: dict[str, Any] = {}
    with preserve_state(model), quiet():
        for name in dict.fromkeys([*vars(model), *of_classes]):
            member = inspect.getattr_static(model, name)
            is_computed = isinstance(member, (property, functools.cached_property))
            if name.startswith("_") or name == "training" or (not is_computed and hasattr(member, "__get__")):
                continue
            getter = getattr(member, "fget", None) or getattr(member, "func", None) if is_computed else None
            if talks(getter):
                continue
            try:
                value = getattr(model, name)
            except Exception:  # A property that does not apply to this model.
                continue
            if not callable(value) and not any(isinstance(x, (torch.Tensor, nn.Module)) for _, x in leaves(value, "")):
                found[name] = value
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), None)
    return found if dtype is None else {"dtype": dtype, **found}
