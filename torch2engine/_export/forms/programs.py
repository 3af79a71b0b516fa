"""An `ExportedProgram`, or its module, as an ordinary module."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ..._core.calls.call import Call

_MARK = "_t2e_is_exported"


def shallow_copy(module: nn.Module) -> nn.Module:
    """It has the module's tensors and submodules, but may be given other submodules."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules))
    return twin


def with_modes(module: nn.Module) -> nn.Module:
    """A program's module raises on `train` and `eval`, as its mode was fixed at the export. This copy does not."""
    if not (isinstance(module, torch.fx.GraphModule) and "train" in vars(module)):
        return module
    twin = shallow_copy(module)
    for name in ("train", "eval"):
        vars(twin).pop(name, None)
    vars(twin)[_MARK] = True
    return twin


def is_exported(module: nn.Module) -> bool:
    return _MARK in vars(module)


def stored_example(model: Any) -> Call | None:
    """The call that a program was exported with."""
    if not isinstance(model, torch.export.ExportedProgram) or model.example_inputs is None:
        return None
    args, kwargs = model.example_inputs
    return Call(*args, **kwargs)
