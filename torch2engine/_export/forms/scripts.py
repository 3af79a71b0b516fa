"""A traced or scripted module as an ordinary module."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import nn

from ...errors import InputError


class Scripted(nn.Module):
    """Runs a TorchScript module of its own, in eval mode, and has its tensors under the same names.

    That module is not a submodule, because it takes no hooks, and Python cannot see the calls inside it.
    """

    def __init__(self, script: torch.jit.ScriptModule) -> None:
        super().__init__()
        if not script._c._has_method("forward"):
            raise InputError("The TorchScript module has no compiled forward. Script or trace it with one.")
        vars(self)["forward"] = _Forward(script.eval())
        _mirror(script, self)

    @property
    def _script(self) -> torch.jit.ScriptModule:
        return vars(self)["forward"].script  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Any]) -> Scripted:
        """Takes the tensors that `memo` has, which may be on another device. TorchScript's own copy ignores it."""
        script = copy.deepcopy(self._script)
        for own, twin in zip(self._script.modules(), script.modules(), strict=True):
            for name, tensor in (*own._parameters.items(), *own._buffers.items()):
                if id(tensor) in memo:
                    setattr(twin, name, memo[id(tensor)])
        return Scripted(script)


def _mirror(script: Any, plain: nn.Module) -> nn.Module:
    plain._parameters.update(script._parameters.items())
    plain._buffers.update(script._buffers.items())
    plain._modules.update({name: _mirror(child, nn.Module()) for name, child in script._modules.items()})
    return plain


class _Forward:
    def __init__(self, script: Any) -> None:
        self.script = script
        self.__signature__ = inspect.Signature([_parameter(each) for each in script.forward.schema.arguments[1:]])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.__signature__.bind(*args, **kwargs)
        with torch.jit.optimized_execution(False):  # Fused kernels would hide operators from those who watch the run.
            return self.script(*call.args, **call.kwargs)


def _parameter(argument: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    return inspect.Parameter(argument.name.replace(".", "_"), kind, default=default)
