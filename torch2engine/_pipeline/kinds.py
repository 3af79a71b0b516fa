"""Sorting calls into kinds. The calls of one kind differ only in their tensors and their Python numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._core.arrays import DTYPES, StoredArray
from .._core.calls import structure
from .._core.calls.call import Call
from .._core.calls.kinds import MOST_KINDS
from .._core.calls.signature import Signature
from .._core.storage.spool import Spool
from .._runtime.pytorch.memory import dtype_name, from_numpy, is_tensor, to_numpy
from ..errors import InputError

Number = int | float


@dataclass(frozen=True)
class _Stored:
    """One call. Its tensors are in a temporary file, so that any number of calls fits."""

    tensors: dict[str, tuple[StoredArray | torch.Tensor, torch.device]]
    numbers: dict[str, Number]


class Kind:
    """With `by_type`, calls whose tensors differ in rank or element type are of different kinds."""

    def __init__(self, function: Callable[..., Any], first: Call, by_type: bool) -> None:
        self.signature = Signature.of(function, first, is_tensor)
        self._open = self.signature.with_numbers(lambda _: "object")
        self._by_type = by_type
        self._types: list[tuple[int, torch.dtype]] | None = None
        self._spool = Spool()
        self._stored: list[_Stored] = []

    def __len__(self) -> int:
        return len(self._stored)

    def parts_of(self, call: Call) -> tuple[dict[str, torch.Tensor], dict[str, Number]] | None:
        """The call's tensors and numbers, if it is of this kind."""
        try:
            leaves = self._open.flatten(call.args, call.kwargs, is_tensor)
        except InputError:
            return None
        named = list(zip(self._open.tensor_names, leaves, strict=True))
        tensors = {name: leaf for name, leaf in named if is_tensor(leaf)}
        types = [(tensor.dim(), tensor.dtype) for tensor in tensors.values()]
        self._types = types if self._types is None else self._types
        if self._by_type and types != self._types:
            return None
        return tensors, {name: _plain(leaf.item()) for name, leaf in named if not is_tensor(leaf)}

    def add(self, tensors: dict[str, torch.Tensor], numbers: dict[str, Number]) -> None:
        def kept(tensor: torch.Tensor) -> StoredArray | torch.Tensor:
            return StoredArray.of(to_numpy(tensor), self._spool) if dtype_name(tensor) in DTYPES else tensor

        self._stored.append(_Stored({name: (kept(each), each.device) for name, each in tensors.items()}, numbers))

    def lead_with_largest(self) -> None:
        """The first call is the example, which the engine is tuned for."""
        sizes = [sum(math.prod(data.shape) for data, _ in each.tensors.values()) for each in self._stored]
        self._stored.insert(0, self._stored.pop(sizes.index(max(sizes))))

    @property
    def varying(self) -> dict[str, str]:
        """The numbers that differ among the calls, with the types of their inputs."""
        columns = {name: [each.numbers[name] for each in self._stored] for name in self._stored[0].numbers}
        return {
            name: structure.NUMBER_TYPES[float if float in map(type, values) else int]
            for name, values in columns.items()
            if any(value != values[0] and value == value for value in values)
        }

    def groups(self, inputs: Collection[str]) -> list[list[int]]:
        """The calls, grouped by the values of the numbers that are not `inputs`."""
        fixed = [name for name in self.varying if name not in inputs]
        found: dict[tuple[Number, ...], list[int]] = {}
        for index, each in enumerate(self._stored):
            found.setdefault(tuple(each.numbers[name] for name in fixed), []).append(index)
        return list(found.values())

    def calls(self, indices: Iterable[int], inputs: Collection[str] = ()) -> Iterator[Call]:
        varying = self.varying
        implied = self._open.arguments.keys() - self.signature.arguments.keys()
        unsaid = [name for name in implied if not varying.keys() & set(self._open.arguments[name].tensor_names)]
        for stored in map(self._stored.__getitem__, indices):
            leaves: dict[str, Any] = dict(stored.numbers)
            for name, (data, device) in stored.tensors.items():
                leaves[name] = from_numpy(data.read()).to(device) if isinstance(data, StoredArray) else data
            call = self._open.call([leaves[name] for name in self._open.tensor_names])
            for name in unsaid:
                del call.kwargs[name]
            call._numbers = {name: varying[name] for name in inputs}
            call._stored = {name: data for name, (data, _) in stored.tensors.items() if isinstance(data, StoredArray)}
            yield call


def _plain(number: Any) -> Number:
    return number if type(number) in structure.NUMBER_TYPES else number.item()


class Stream:
    """Calls in their order, sorted into `kinds`."""

    def __init__(self, function: Callable[..., Any], calls: Iterable[Call] = (), by_type: bool = False) -> None:
        self.kinds: list[Kind] = []
        self._function, self._by_type = function, by_type
        self._order: list[tuple[Kind, int]] = []
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> None:
        self.keep(*self.sort(call))

    def sort(self, call: Call) -> tuple[Kind, dict[str, torch.Tensor], dict[str, Number]]:
        """The call's kind, which may be a new one, with its tensors and numbers."""
        kind, parts = next(((kind, parts) for kind in self.kinds if (parts := kind.parts_of(call))), (None, None))
        if kind is None:
            if len(self.kinds) == MOST_KINDS:
                raise InputError(
                    f"The calls are of more than {MOST_KINDS} kinds, and each kind needs an engine. Calls of "
                    "one kind have the same structure, and the same None, bool and str arguments. Pass "
                    "fewer kinds in samples=."
                )
            kind = Kind(self._function, call, self._by_type)
            parts = kind.parts_of(call)
        if parts is None:
            raise InputError(
                "The call holds a value that does not equal itself, so no later call could match it. Pass it as "
                "a tensor."
            )
        return kind, *parts

    def keep(self, kind: Kind, tensors: dict[str, torch.Tensor], numbers: dict[str, Number]) -> None:
        kind.add(tensors, numbers)
        self.kinds += [kind] * (len(kind) == 1)
        self._order.append((kind, len(kind) - 1))

    def __iter__(self) -> Iterator[Call]:
        return (call for kind, index in self._order for call in kind.calls([index]))
