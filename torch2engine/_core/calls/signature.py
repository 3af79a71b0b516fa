"""A model's parameters, and the structure that its arguments and result had at conversion."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import InputError
from . import structure
from .call import Call
from .structure import IsTensor, Tree


@dataclass(frozen=True, eq=False)
class Signature:
    """Maps a call to a flat list of tensors, and back."""

    positional: tuple[str, ...]
    variadic: str | None
    defaults: Mapping[str, Tree]
    arguments: Mapping[str, Tree]
    given_by_position: int
    result: Tree
    takes_feeds: bool = False  # As ONNX graphs do: NumPy arrays, and one mapping of all inputs by name.
    changes: tuple[str, ...] = ()  # The arguments whose containers the model changes. `result` then has them too.
    writes: tuple[str, ...] = ()  # Those among them that are tensors, which it writes into.

    @classmethod
    def of(cls, function: Callable[..., Any], call: Call, is_tensor: IsTensor) -> Signature:
        """The signature without its result, which is known only after running the function."""
        declared = inspect.signature(function)
        try:
            declared.bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise InputError(f"The example does not fit forward({', '.join(declared.parameters)}): {error}.") from None
        parameters = declared.parameters.values()
        bare = cls(
            positional=tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
            variadic=next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None),
            defaults={
                p.name: structure.describe(p.default, p.name, lambda _: False)
                for p in parameters
                if p.default is not p.empty
            },
            arguments={},
            given_by_position=len(call.args),
            result=Tree("value", "output"),
        )
        given = bare._by_name(call.args, call.kwargs)
        order = [name for name in declared.parameters if name in given]
        order += [name for name in given if name not in order]
        made = replace(bare, arguments={name: structure.describe(given[name], name, is_tensor) for name in order})
        return made.with_numbers(lambda tree: call._numbers.get(tree.path)) if call._numbers else made

    def with_numbers(self, dtype_of: Callable[[Tree], str | None]) -> Signature:
        """Each int or float that `dtype_of` gives a type for may vary, also where the call left it at its default."""
        trees = {name: structure.with_numbers(tree, dtype_of) for name, tree in self.arguments.items()}
        for name, default in self.defaults.items():
            if name not in trees and (tree := structure.with_numbers(default, dtype_of)).tensor_names:
                trees[name] = tree
        return replace(self, arguments=trees)

    @classmethod
    def of_graph(cls, inputs: Sequence[str], outputs: Sequence[str]) -> Signature:
        leaves = tuple(Tree("tensor", name) for name in outputs)
        several = Tree("sequence", "output", None, tuple(range(len(leaves))), leaves, tuple, "builtins.tuple")
        arguments = {name: Tree("tensor", name) for name in inputs}
        return cls(tuple(inputs), None, {}, arguments, len(inputs), leaves[0] if len(leaves) == 1 else several, True)

    @cached_property
    def tensor_names(self) -> list[str]:
        return [name for tree in self.arguments.values() for name in tree.tensor_names]

    @cached_property
    def number_names(self) -> set[str]:
        return {tree.path for top in self.arguments.values() for tree in top.walk() if tree.kind == "number"}

    @cached_property
    def complex_parts(self) -> set[str]:
        """The names of the real and imaginary parts among the arguments and the result."""
        trees = (tree for top in (*self.arguments.values(), self.result) for tree in top.walk())
        return {name for tree in trees if tree.kind == "complex" for name in tree.tensor_names}

    @cached_property
    def _plain_count(self) -> int:
        """How many arguments there are, if they are the leading parameters and all tensors."""
        plain = all(tree.kind == "tensor" for tree in self.arguments.values())
        return len(self.arguments) if plain and tuple(self.arguments) == self.positional[: len(self.arguments)] else -1

    @property
    def is_plain(self) -> bool:
        return self._plain_count >= 0

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.positional, args, strict=False))
        if len(args) > len(self.positional):
            if self.variadic is None:
                raise InputError(
                    f"The call has {len(args)} positional arguments, but the model takes {list(self.positional)}."
                )
            given[self.variadic] = tuple(args[len(self.positional) :])
        for name, value in kwargs.items():
            if name in given:
                raise InputError(f"{name!r} was given twice, by position and by keyword.")
            given[name] = value
        return given

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_tensor: IsTensor) -> Sequence[Any]:
        if not kwargs and len(args) == self._plain_count and all(map(is_tensor, args)):
            return args
        if self.takes_feeds and not kwargs and len(args) == 1 and isinstance(args[0], Mapping):
            kwargs, args = args[0], ()
        given = self._by_name(args, kwargs)
        for name, value in given.items():
            if name not in self.arguments:
                if name not in self.defaults:
                    raise InputError(
                        f"{name!r} is not among the converted arguments, {list(self.arguments)}. To use it, "
                        "convert with an example that passes it."
                    )
                structure.flatten(self.defaults[name], value, is_tensor)
        tensors = []
        for name, tree in self.arguments.items():
            if name in given:
                tensors += structure.flatten(tree, given[name], is_tensor)
            elif name in self.defaults and self.number_names.intersection(tree.tensor_names):
                tensors += structure.flatten(tree, structure.assemble(self.defaults[name], iter(())), is_tensor)
            elif name not in self.defaults or structure.to_json(tree) != structure.to_json(self.defaults[name]):
                wanted = repr(tree.value) if tree.kind == "value" else f"a {tree.kind}"
                raise InputError(
                    f"{name!r} is missing. The model was converted with {wanted} for it. Pass it, or add a call "
                    "without it to samples=."
                )
        return tensors

    def call(self, tensors: Sequence[Any]) -> Call:
        """A call laid out like the example, with these tensors."""
        supply = iter(tensors)
        values = {name: structure.assemble(tree, supply) for name, tree in self.arguments.items()}
        values.update({name: values[name].clone() for name in self.writes})
        args = [values.pop(name) for name in self.positional[: self.given_by_position]]
        if self.variadic in values:
            args += values.pop(self.variadic)
        return Call(*args, **values)

    def run(self, function: Callable[..., Any], call: Call) -> Any:
        """The function's result in the form of `result`: with the arguments that it changes, if there are any."""
        result = function(*call.args, **call.kwargs)
        if not self.changes:
            return result
        given = self._by_name(call.args, call.kwargs)
        return result, {name: given[name] for name in self.changes}

    def delivered(self, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The inverse of `run`: changes the caller's arguments as the model would, and gives its own result."""
        if not self.changes:
            return result
        given = self._by_name(args, kwargs)
        for name, value in result[1].items():
            given[name].copy_(value) if name in self.writes else structure.updated(given.get(name), value)
        return result[0]

    def changed_by(self, call: Call, tensors: Sequence[Any], is_tensor: IsTensor) -> tuple[str, ...]:
        """The arguments of a call that was made from `tensors`, which hold something else by now."""
        given, found = self._by_name(call.args, call.kwargs), []
        before = dict(zip(self.tensor_names, tensors, strict=True))
        made_anew = self.number_names | self.complex_parts
        for name, tree in self.arguments.items():
            try:
                now = zip(tree.tensor_names, structure.flatten(tree, given[name], is_tensor), strict=True)
                found += [name] * any(_differ(before[k], v) if k in made_anew else before[k] is not v for k, v in now)
            except InputError:
                found.append(name)
        return tuple(found)

    def __str__(self) -> str:
        return f"({', '.join(f'{name}={structure.sketch(tree)}' for name, tree in self.arguments.items())})"

    def to_json(self) -> dict[str, Any]:
        return {
            "positional": self.positional,
            "variadic": self.variadic,
            "defaults": {name: structure.to_json(tree) for name, tree in self.defaults.items()},
            "arguments": {name: structure.to_json(tree) for name, tree in self.arguments.items()},
            "given_by_position": self.given_by_position,
            "result": structure.to_json(self.result),
            "takes_feeds": self.takes_feeds,
            "changes": self.changes,
            "writes": self.writes,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], known: Mapping[str, Any]) -> Signature:
        return cls(
            tuple(data["positional"]),
            data["variadic"],
            {name: structure.from_json(tree, known) for name, tree in data["defaults"].items()},
            {name: structure.from_json(tree, known) for name, tree in data["arguments"].items()},
            data["given_by_position"],
            structure.from_json(data["result"], known),
            data["takes_feeds"],
            tuple(data.get("changes", ())),
            tuple(data.get("writes", ())),
        )


def _differ(before: Any, now: Any) -> bool:
    now = now.item() if isinstance(now, np.ndarray) else now
    return bool(((before != now) & (before == before)).any())
