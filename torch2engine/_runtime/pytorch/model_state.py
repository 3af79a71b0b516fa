"""Using the caller's model without changing it, and without copying its weights."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..._core.graph.origin import user_location
from ...errors import ExportError
from .randomness import PrivateRandomness, fresh_generators
from .snapshot import Snapshot

IS_UNDECORATED = ContextVar("IS_UNDECORATED", default=False)


class ModelChangesStateError(ExportError):
    """The model writes to its own state or its arguments. `written` is the tensor, if it was written in place."""

    written: torch.Tensor | None = None
    argument: str | None = None  # Its name, if it is a whole argument.


def owned_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    plain = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return {**plain, **dict(model.named_buffers()), **dict(model.named_parameters())}


def model_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every tensor that an exporter may make a weight of, under each of its names."""
    named = {
        **dict(model.named_buffers(remove_duplicate=False)),
        **dict(model.named_parameters(remove_duplicate=False)),
    }
    saved = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}
    return {**named, **saved}


def layout_of(model: nn.Module) -> dict[str, str]:
    return {name: f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for name, t in model_state(model).items()}


def storage_of(tensor: Any) -> int:
    plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if plain else 0


class WriteGuard(TorchDispatchMode):
    """Stops an operator before it writes to a protected tensor. `protected` is keyed by what to call each one."""

    def __init__(self, protected: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {storage_of(tensor): name for name, tensor in protected.items() if storage_of(tensor)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable or "batch_norm" in func._schema.name:
            given = {**dict(zip((a.name for a in func._schema.arguments), args, strict=False)), **kwargs}
            written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
            written += [given.get("running_mean")] if given.get("training") else []  # Its schema does not say so.
            for tensor in tree_leaves(written):
                if name := self._names.get(storage_of(tensor)):
                    place = user_location(
                        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)
                    )
                    error = ModelChangesStateError(
                        f"The model changes {name} in place ({func._schema.name}{place and ' at '}{place}), "
                        "which an engine cannot reproduce. Clone it first, or pass state in as an argument "
                        "and return the new state."
                    )
                    error.written = tensor
                    raise error
        return func(*args, **kwargs)


@contextmanager
def undecorated() -> Iterator[None]:
    """Inside the block, decorated modules run their own PyTorch code in this thread."""
    token = IS_UNDECORATED.set(True)
    try:
        yield
    finally:
        IS_UNDECORATED.reset(token)


@contextmanager
def preserve_state(model: nn.Module, private_randomness: bool = True) -> Iterator[None]:
    """Eval mode with no gradients and no autocast. Attributes and flags come back afterwards.

    Without `private_randomness`, the caller enters `PrivateRandomness` where it is needed, as it slows each operator.
    """
    snapshot = Snapshot(model)
    tensors = owned_tensors(model)
    try:
        with (
            undecorated(),
            fresh_generators(),
            PrivateRandomness() if private_randomness else nullcontext(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda" if torch.cuda.is_initialized() else "cpu", enabled=False),
        ):
            try:
                with WriteGuard(tensors):
                    model.eval()
            except ModelChangesStateError:  # Some adapters merge their weights in eval(), and compute the same without.
                snapshot.restore()
                for module in model.modules():
                    module.training = False
            yield
    finally:
        snapshot.restore()
