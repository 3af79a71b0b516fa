"""What a submodule is called with, and how much of the model's work it does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ..._core.arrays import Array
from ..._core.calls.call import Call
from ..._core.calls.signature import Signature
from ..._runtime.pytorch.hybrid import intercept, submodule
from ..._runtime.pytorch.memory import is_tensor
from ..._verify.reference import ReferenceFailedError
from ..._verify.torch_reference import TorchReference
from ...errors import InputError

_MOST_CALLS = 12


@dataclass
class Cost:
    flops: int = 0
    operators: int = 0

    def share_of(self, total: Cost) -> float:
        return self.flops / total.flops if total.flops else self.operators / max(total.operators, 1)


@dataclass
class Recording:
    """`cost` is on the example. `data_sizes` has the sizes that data had decided by the time of a call."""

    calls: list[Call] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    data_sizes: set[int] = field(default_factory=set)
    signature: Signature | None = None
    shapes: list[list[torch.Size]] = field(default_factory=list)

    def add(self, forward: Callable[..., Any], call: Call) -> None:
        """Keeps one call for each shape. Those unlike the first will run in PyTorch."""
        try:
            self.signature = self.signature or Signature.of(forward, call, is_tensor)
            tensors = self.signature.flatten(call.args, call.kwargs, is_tensor)
        except InputError:
            return
        shapes = [tensor.shape for tensor in tensors]
        alike = not self.shapes or list(map(len, shapes)) == list(map(len, self.shapes[0]))
        if alike and shapes not in self.shapes and (len(self.calls) < _MOST_CALLS or self._is_extreme(shapes)):
            self.shapes.append(shapes)
            self.calls.append(self.signature.call([tensor.clone() for tensor in tensors]))

    def _is_extreme(self, shapes: list[torch.Size]) -> bool:
        table = torch.tensor([[size for shape in call for size in shape] for call in (*self.shapes, shapes)])
        return bool(((table[-1] > table[:-1].amax(0)) | (table[-1] < table[:-1].amin(0))).any())


class _Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = Cost()
        self.open: list[Cost] = [self.total]
        self.data_sizes: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        formula = flop_registry.get(func.overloadpacket)
        flops = formula(*args, **(kwargs or {}), out_val=result) if formula else _recurrent_flops(func, args)
        for cost in self.open:
            cost.flops += flops
            cost.operators += 1
        masked = func is torch.ops.aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        sized_by_data = torch.Tag.dynamic_output_shape in func.tags and func is not torch.ops.aten.index.Tensor
        if masked or sized_by_data or func._schema.name.endswith("nms"):
            self.data_sizes.update(leaf.shape[0] for leaf in tree_leaves(result) if is_tensor(leaf) and leaf.dim())
        elif type(result) is int and func is torch.ops.aten._local_scalar_dense.default:
            self.data_sizes.add(result)
        return result


def _recurrent_flops(func: Any, args: Sequence[Any]) -> int:
    """torch has no formula for its fused recurrent kernels. Each weight matrix meets each step once."""
    if "rnn" not in func._schema.name:
        return 0
    weights = args[1] if isinstance(args[1], list) else args[1:3]
    return int(2 * args[0].numel() // args[0].shape[-1] * sum(w.numel() for w in weights if w.dim() == 2))


def record(
    reference: TorchReference, paths: Sequence[str], calls: Sequence[Sequence[Array]]
) -> tuple[dict[str, Recording], Cost]:
    """Runs the model on each call, the example first. Also gives the example's total work."""
    recordings = {path: Recording() for path in paths}
    total = None
    for arrays in calls:
        meter = _Meter()

        def watch(
            recording: Recording, module: Any, meter: _Meter, counted: bool, own_call: Any, /, *args: Any, **kwargs: Any
        ) -> Any:
            outer, meter.open = meter.open, []
            recording.add(module.forward, Call(*args, **kwargs))
            recording.data_sizes |= meter.data_sizes
            meter.open = [*outer, recording.cost] if counted else outer
            try:
                return own_call(*args, **kwargs)
            finally:
                meter.open = outer

        for path, recording in recordings.items():  # Each run ends by putting the model back as it was.
            module = submodule(reference.model, path)
            intercept(module, functools.partial(watch, recording, module, meter, total is None))
        try:
            reference.own.call(arrays, meter)
        except ReferenceFailedError:
            continue
        finally:
            reference.own.restore()
        total = total or meter.total
    return recordings, total or Cost()
