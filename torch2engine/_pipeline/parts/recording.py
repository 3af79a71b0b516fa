"""What a program calls its modules with, and how much of its work each of them does."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ..._core.calls.call import Call
from ..._runtime.pytorch.calls import without_autocast
from ..._runtime.pytorch.interception import CALL, Site, intercept, underneath
from ..._runtime.pytorch.memory import is_tensor
from ...errors import InputError
from ..kinds import Kind, Number, Stream

_MOST_CALLS = 12
_REPEATS_KEPT = (2, 6, 20)  # Of calls with the same shapes. Later steps of a loop have other ranges.
_Row = tuple[Number, ...]  # The sizes and numbers of a call.
_READS = ("aten::_local_scalar_dense", "aten::is_nonzero", "aten::item", "aten::equal")


@dataclass
class Cost:
    flops: int = 0
    operators: int = 0

    def share_of(self, total: Cost) -> float:
        return self.flops / total.flops if total.flops else self.operators / max(total.operators, 1)


class Recording:
    """Some calls of one site. `cost` is in the first run. `data_sizes` has the sizes that data had decided by then.

    `refusal` says why a call could not be kept. `loops` is set if a call repeats a step until its data says to stop.
    `may_loop` allows for several steps between two looks at the data. `counts_steps` is set if an argument gives
    the number of repeats. `inner` has the modules that do heavy work inside the calls.
    """

    def __init__(self, module: nn.Module, method: str) -> None:
        self.module = module
        self._stream = Stream(underneath(getattr(module, "forward" if method == CALL else method)), by_type=True)
        self.cost = Cost()
        self.data_sizes: set[int] = set()
        self.refusal = ""
        self.loops = self.may_loop = self.counts_steps = False
        self.inner: set[nn.Module] = set()
        self._samplers: dict[Kind, _Sampler] = {}

    def add(self, call: Call) -> None:
        try:
            kind, tensors, numbers = self._stream.sort(without_autocast(self.module, call))
            if tensors and next(iter(tensors.values())).numel():
                self._samplers.setdefault(kind, _Sampler(self._stream, kind)).add(tensors, numbers)
        except (InputError, RecursionError) as error:
            self.refusal = str(error)

    @property
    def stream(self) -> Stream:
        """The calls to convert with, once the program has run."""
        for sampler in self._samplers.values():
            sampler.finish()
        return self._stream


class _Sampler:
    """Chooses among the calls of one kind: the first that differ, a few repeats, the extremes, and the last.

    An extreme has the least or the most of a size or a number. The last call has gone furthest in a stream.
    """

    def __init__(self, stream: Stream, kind: Kind) -> None:
        self._stream, self._kind = stream, kind
        self._kept: Counter[_Row] = Counter()
        self._held: list[tuple[_Row, dict[str, torch.Tensor], dict[str, Number]]] = []  # Later calls may outdo these.

    def add(self, tensors: dict[str, torch.Tensor], numbers: dict[str, Number]) -> None:
        row = (*(size for tensor in tensors.values() for size in tensor.shape), *numbers.values())
        repeats, count = self._kept[row] + 1, len(self._kind)
        is_kept = count < _MOST_CALLS if repeats == 1 else repeats in _REPEATS_KEPT and count < _MOST_CALLS // 2
        if is_kept or repeats > 1:
            self._kept[row] = repeats
        if self._held:
            rows = [*self._kept, *(each[0] for each in self._held), row]
            columns = list(zip(*rows, strict=True))
            extremes = {column.index(end(column)) for column in columns for end in (min, max)}
            self._held = [each for index, each in enumerate(self._held, len(self._kept)) if index in extremes]
        if is_kept:
            self._stream.keep(self._kind, tensors, numbers)
        else:
            self._held.append((row, {name: tensor.detach().clone() for name, tensor in tensors.items()}, numbers))

    def finish(self) -> None:
        while self._held:
            self._stream.keep(self._kind, *self._held.pop(0)[1:])


class Meter(TorchDispatchMode):
    """Adds the work of each operator to the `open` costs."""

    def __init__(self) -> None:
        super().__init__()
        self.total = Cost()
        self.open: list[Cost] = [self.total]
        self.data_sizes: set[int] = set()
        self.reads = 0

    @contextlib.contextmanager
    def counting(self, sites: Mapping[Site, nn.Module]) -> Iterator[dict[Site, Cost]]:
        """Gives the work inside each site's calls."""
        costs = {site: Cost() for site in sites}

        def handler(cost: Cost, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
            flops, operators = self.total.flops, self.total.operators
            result = own_call(*args, **kwargs)
            cost.flops += self.total.flops - flops
            cost.operators += self.total.operators - operators
            return result

        with contextlib.ExitStack() as stack:
            for site, module in sites.items():
                stack.callback(intercept(module, site.method, functools.partial(handler, costs[site])))
            yield costs

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        formula = flop_registry.get(func.overloadpacket)
        if formula is None and torch.is_inference_mode_enabled():  # There, operators such as linear arrive whole.
            with self:
                if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        if formula is not None and "_scaled_dot_product" in func._schema.name and "backward" not in func._schema.name:
            formula = _attention_flops
        result = func(*args, **(kwargs or {}))
        self.reads += func._schema.name in _READS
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


def _attention_flops(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> int:
    """In torch 2.11, its own formula raises for grouped heads."""
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent_flops(func: Any, args: Sequence[Any]) -> int:
    """torch has no formula for its fused recurrent kernels. Each weight matrix meets each step once."""
    if "rnn" not in func._schema.name:
        return 0
    weights = args[1] if isinstance(args[1], list) else args[1:3]
    return int(2 * args[0].numel() // args[0].shape[-1] * sum(w.numel() for w in weights if w.dim() == 2))


class Recorder:
    """Records the outermost calls of sites that are neither `opened` nor `closed`.

    A call of an opened site runs in PyTorch, so the calls inside it count. One of a closed site hides them.
    """

    def __init__(
        self,
        opened: Container[Site],
        closed: Container[Site],
        declines: Callable[[nn.Module, Call], str],
        hides: Callable[[nn.Module, Call], bool],
    ) -> None:
        self.recordings: dict[Site, Recording] = {}
        self.nested: set[Site] = set()  # The sites that are also called inside one that is being recorded.
        self.declined: dict[Site, str] = {}
        self.total: Cost | None = None
        self._opened, self._closed, self._declines, self._hides = opened, closed, declines, hides
        self._outer: Site | None = None
        self._is_hidden = False
        self._steps: Counter[Site] = Counter()

    @contextlib.contextmanager
    def watching(self, sites: Mapping[Site, nn.Module]) -> Iterator[Meter]:
        """For one run of the program, which the caller makes inside the meter."""
        meter, thread = Meter(), threading.get_ident()

        def handler(site: Site, module: nn.Module, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return own_call(*args, **kwargs)
            return self._watch(site, module, meter, own_call, Call(*args, **kwargs))

        with contextlib.ExitStack() as stack:
            for site, module in sites.items():
                if site not in self._opened:
                    stack.callback(intercept(module, site.method, functools.partial(handler, site, module)))
            yield meter
        self.total = self.total or meter.total

    def _watch(self, site: Site, module: nn.Module, meter: Meter, own_call: Any, call: Call) -> Any:
        if self._outer is not None:
            if not self._is_hidden and site != self._outer:
                self.nested.add(site)
            flops = meter.total.flops
            result = own_call(*call.args, **call.kwargs)
            if meter.total.flops > flops and not self._is_hidden:
                self._steps[site] += 1
                self.recordings[self._outer].inner.add(module)
            return result
        self._is_hidden = site in self._closed or self._hides(module, call)
        if not self._is_hidden and (reason := self._declines(module, call)):
            self.declined.setdefault(site, reason)
            return own_call(*call.args, **call.kwargs)
        outer, recording = meter.open, None
        if not self._is_hidden:
            recording = self.recordings[site] = self.recordings.get(site) or Recording(module, site.method)
            meter.open = []
            recording.add(call)
            recording.data_sizes |= meter.data_sizes
        meter.open = [*outer, recording.cost] if recording and self.total is None else outer
        self._outer, self._steps, reads = site, Counter(), meter.reads
        try:
            return own_call(*call.args, **call.kwargs)
        finally:
            meter.open, self._outer = outer, None
            repeats = max(self._steps.values(), default=0)
            if recording is not None:
                recording.loops |= 2 < repeats <= meter.reads - reads + 1
                recording.may_loop |= min(repeats, meter.reads - reads + 1) > 2
                counts = [each for each in (*call.args, *call.kwargs.values()) if type(each) is int]
                recording.counts_steps |= repeats > 2 and any(repeats in (n - 1, n, n + 1, 2 * n) for n in counts)
