"""`.pt2` and TorchScript files on the command line, where their calls come from flags."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from .._core.arrays import Array
from .._core.calls.call import Call
from .._core.calls.signature import Signature
from .._core.graph.graph import Graph
from .._core.storage.files import PathLike
from .._export.describe import unwrapped
from .._export.forms.files import loaded
from .._export.forms.programs import stored_example
from .._runtime.pytorch.memory import from_numpy, is_tensor
from ..errors import InputError
from ..export import export_onnx
from .shapes import profiles_of

Profile = Mapping[str, Sequence[Sequence[int]]]


class TorchFile:
    """`calls` are the `samples`. With none, there is one call, at the first profile's `opt` shapes."""

    def __init__(self, path: PathLike, arguments: Any, samples: Sequence[Mapping[str, Array]] = ()) -> None:
        self.model = loaded(path)
        self._forward, self._example = unwrapped(self.model).forward, stored_example(self.model)
        self._signature = Signature.of(self._forward, self._example, is_tensor) if self._example else None
        self.profiles = profiles_of(arguments, self.input_names)
        given = [{name: from_numpy(array) for name, array in sample.items()} for sample in samples]
        self.calls = [self._call(tensors) for tensors in given or [self._made_up(self.profiles[0])]]

    def input_names(self) -> list[str]:
        return self._signature.tensor_names if self._signature else list(inspect.signature(self._forward).parameters)

    @cached_property
    def graph(self) -> Graph:
        return export_onnx(self.model, samples=self.calls, profiles=self.profiles, verify=False)

    def _made_up(self, profile: Profile) -> dict[str, torch.Tensor]:
        """A program's example, repeated or cut to fit. TorchScript keeps no example, and gets float32 noise."""
        shapes, generator = {name: triple[1] for name, triple in profile.items()}, torch.Generator().manual_seed(0)
        if unknown := [name for name in shapes if name not in self.input_names()]:
            raise InputError(f"The shapes name {unknown[0]!r}, but the inputs are {self.input_names()}.")
        if self._signature is None or self._example is None:
            if not shapes:
                raise InputError(
                    f"The file holds no example of its inputs, {self.input_names()}. Give --shapes, or --samples."
                )
            return {name: torch.randn(tuple(shape), generator=generator) for name, shape in shapes.items()}
        stored = self._signature.flatten(self._example.args, self._example.kwargs, is_tensor)
        tensors = dict(zip(self.input_names(), stored, strict=True))
        for name, shape in shapes.items():
            values = tensors[name].flatten()
            tensors[name] = values[torch.arange(torch.Size(shape).numel()) % len(values)].reshape(shape)
        return tensors

    def _call(self, tensors: Mapping[str, torch.Tensor]) -> Call:
        if self._signature is None:
            return Call(**tensors)
        if set(tensors) != set(self.input_names()):
            raise InputError(f"A sample has {list(tensors)}, but the inputs are {self.input_names()}.")
        return self._signature.call([tensors[name] for name in self.input_names()])
