"""The modules that a program holds, and the methods of theirs that it may call."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._core.calls.call import Call
from ..._runtime.pytorch.interception import Site
from ..._runtime.pytorch.snapshot import fields_of
from ..._runtime.pytorch.tracking.contents import BOOKKEEPING, checksum
from ...errors import InputError
from ...runtime import EngineModule

_DEPTH = 4
_LONGEST = 1000


def modules_of(target: Any) -> dict[str, nn.Module]:
    """By path, the modules in an object, in its attributes and in its containers. The shortest path names each."""
    found: dict[str, nn.Module] = {}
    seen: set[int] = set()
    pending = deque([("", target, _DEPTH)])
    while pending:
        path, value, depth = pending.popleft()
        if id(value) in seen or isinstance(value, (EngineModule, torch.jit.ScriptModule)):
            continue
        owners = [(path, value)]
        if isinstance(value, nn.Module):
            owners = [(name, each) for name, each in value.named_modules(prefix=path) if id(each) not in seen]
            found.update(
                (n, each) for n, each in owners if not isinstance(each, (EngineModule, torch.jit.ScriptModule))
            )
        seen.update(id(owner) for _, owner in owners)
        for name, owner in owners if depth else ():
            pending += [(f"{name}.{key}".lstrip("."), item, depth - 1) for key, item in _items(owner)]
    if not found:
        raise InputError(
            f"target must be an nn.Module, or an object or a list that holds some, not {target!r:.80}. "
            "For a method or a TorchScript module, use convert."
        )
    return found


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    items: Any = fields_of(value) or {}
    if isinstance(value, nn.Module):
        items = {name: item for name, item in vars(value).items() if name not in BOOKKEEPING}
    elif isinstance(value, (dict, list, tuple)):
        items = value if isinstance(value, dict) else dict(enumerate(value))
    if len(items) <= _LONGEST:
        yield from ((key, item) for key, item in dict(items).items() if not isinstance(item, (str, int, float, Tensor)))


def _methods(kind: type) -> list[str]:
    own = (name for base in kind.__mro__ if not base.__module__.startswith("torch.") for name in vars(base))
    names = dict.fromkeys(name for name in own if not name.startswith("__") and not hasattr(nn.Module, name))
    return ["forward", *(name for name in names if inspect.isfunction(inspect.getattr_static(kind, name)))]


def sites_of(modules: Mapping[str, nn.Module]) -> dict[Site, nn.Module]:
    sites = {Site(path, name): module for path, module in modules.items() for name in _methods(type(module))}
    return {site: module for site, module in sites.items() if callable(getattr(module, site.method))}


def why_not_an_engine(module: nn.Module, call: Call) -> str:
    if module.training:
        return "it is in training mode"
    if torch.is_grad_enabled():
        tensors = (leaf for leaf in tree_leaves((call.args, call.kwargs)) if isinstance(leaf, Tensor))
        if any(each.requires_grad for each in module.parameters()) or any(each.requires_grad for each in tensors):
            return "the call needs gradients"
    return ""


def layers_of(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    return {path: f"{type(module).__name__}({module.extra_repr()})" for path, module in modules.items()}


def weights_of(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """The type, shape and checksum of each parameter and persistent buffer."""
    return {
        f"{path}.{name}".lstrip("."): f"{tensor.dtype}{list(tensor.shape)} with checksum {checksum(tensor):08x}"
        for path, module in modules.items()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
        if tensor.layout == torch.strided and not tensor.is_meta
    }
