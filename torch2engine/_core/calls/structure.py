"""Nested Python values as a tree with named tensors for leaves."""

from __future__ import annotations

import copy
import dataclasses
import enum
import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ...errors import InputError

IsTensor = Callable[[Any], bool]
_PLAIN = (type(None), bool, int, float, str)
_PARTS = ("real", "imag")
NUMBER_TYPES = {int: "int64", float: "float32"}


class Record(dict[Any, Any]):
    """Replaces an output class that is not available: a mapping with attribute access."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass(frozen=True)
class Text:
    """All that a file keeps of a value that JSON cannot hold."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Tree:
    """`kind` is "tensor", "value", "sequence", "mapping", "object", "number" or "complex", whose parts are tensors.

    A number is a Python number that the engine takes as a tensor. Its `value` is that tensor's element type.
    """

    kind: str
    path: str
    value: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()
    cls: type | None = None
    class_name: str = ""
    ordered: bool = False  # For a mapping: the model's result depends on the order of its keys.

    def walk(self) -> Iterator[Tree]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def tensor_names(self) -> list[str]:
        return [tree.path for tree in self.walk() if tree.kind in ("tensor", "number")]


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


BUILTIN_CLASSES = {class_name(cls): cls for cls in (tuple, list, dict, OrderedDict)}


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, (enum.Enum, types.ModuleType)) or callable(value):
        return None
    if hasattr(value, "__dict__"):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _is_complex(value: Any) -> bool:
    return str(getattr(value, "dtype", "")).removeprefix("torch.") in ("complex64", "complex128")


def describe(value: Any, path: str, is_tensor: IsTensor, _inside: tuple[int, ...] = ()) -> Tree:
    if is_tensor(value) and _is_complex(value):
        return Tree("complex", path, None, _PARTS, tuple(Tree("tensor", f"{path}.{part}") for part in _PARTS))
    if is_tensor(value):
        return Tree("tensor", path)
    if id(value) in _inside:
        return Tree("value", path, value)
    if isinstance(value, Mapping):
        kind, items = "mapping", dict(value)
    elif isinstance(value, (tuple, list)):
        kind, items = "sequence", dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif (fields := _fields(value)) is not None:
        kind, items = "object", fields
    else:
        return Tree("value", path, copy.copy(value) if isinstance(value, (np.ndarray, set)) else value)
    inside = (*_inside, id(value))
    children = tuple(describe(item, f"{path}.{key}", is_tensor, inside) for key, item in items.items())
    return Tree(kind, path, None, tuple(items), children, type(value), class_name(type(value)))


def _is_generator(value: Any) -> bool:
    """Any will do for another, as a model that draws from one that it is given does not convert."""
    return class_name(type(value)) == "torch._C.Generator"


def _text(value: Any) -> str:
    if _is_generator(value):
        return "a torch.Generator"
    return repr(value.tolist() if isinstance(value, np.ndarray) else value)


def _same(expected: Any, actual: Any) -> bool:
    if expected is actual:
        return True
    if isinstance(expected, Text):
        return expected.text == _text(actual)
    if isinstance(expected, np.ndarray):
        return isinstance(actual, np.ndarray) and np.array_equal(expected, actual)
    # Objects such as key-value caches note where their tensors are.
    if type(expected).__name__ == "device" or _is_generator(expected):
        return type(actual) is type(expected)
    numbers = type(expected) in (int, float) and type(actual) in (int, float)
    return (numbers or type(expected) is type(actual)) and bool(expected == actual)


def _show(value: Any, is_tensor: IsTensor) -> str:
    if is_tensor(value):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if isinstance(value, (*_PLAIN, enum.Enum)) else f"a {type(value).__name__}"


def _wanted(tree: Tree) -> str:
    return {
        "tensor": "a tensor",
        "complex": "a complex tensor",
        "number": "an int" if tree.value == "int64" else "a number",
        "value": f"{tree.value!r:.200}",
        "sequence": f"a sequence of {len(tree.children)}",
        "mapping": f"a mapping with keys {list(tree.keys)}",
        "object": f"a {tree.class_name} with attributes {list(tree.keys)}",
    }[tree.kind]


def flatten(tree: Tree, value: Any, is_tensor: IsTensor, same: Callable[[Any, Any], bool] = _same) -> list[Any]:
    """The tensors of `value` in the tree's order, with arrays for numbers. All else must be as the tree has it."""
    items: Any = None
    if tree.kind == "tensor":
        if is_tensor(value):
            return [value]
    elif tree.kind == "number":
        is_integer = isinstance(value, Integral) and abs(int(value)) < 2**63
        if not isinstance(value, bool) and (is_integer or (tree.value != "int64" and isinstance(value, Real))):
            return [np.asarray(value, tree.value)]
    elif tree.kind == "value":
        if same(tree.value, value) or _same(tree.value, value):
            return []
    elif tree.kind == "complex":
        if is_tensor(value) and _is_complex(value):
            items = value.real, value.imag * 1  # In a conjugated view, the sign is only a flag until it is used.
    elif tree.kind == "sequence":
        if isinstance(value, (tuple, list)) and len(value) == len(tree.children):
            items = value
    else:
        fields = value if tree.kind == "mapping" else _fields(value)
        right_class = tree.kind == "mapping" or type(value).__name__ == tree.class_name.rpartition(".")[2]
        if right_class and isinstance(fields, Mapping) and set(fields) == set(tree.keys):
            items = [fields[key] for key in tree.keys]
            if tree.ordered and tuple(fields) != tree.keys:
                raise InputError(
                    f"{tree.path!r} has its keys in the order {list(fields)}, but the model reads {list(tree.keys)}."
                )
    if items is None:
        raise InputError(
            f"{tree.path!r} is {_show(value, is_tensor)}, but the model was converted for {_wanted(tree)}."
        )
    pairs = zip(tree.children, items, strict=True)
    return [tensor for child, item in pairs for tensor in flatten(child, item, is_tensor, same)]


def assemble(tree: Tree, tensors: Iterator[Any]) -> Any:
    """The inverse of `flatten`."""
    if tree.kind == "tensor":
        return next(tensors)
    if tree.kind == "value":
        return tree.value
    if tree.kind == "number":
        return _as_number(next(tensors))
    cls: Any = tree.cls
    items = [assemble(child, tensors) for child in tree.children]
    if tree.kind == "complex":
        number = items[0] + 0j
        number.imag = items[1]
        return number
    named = any(isinstance(key, str) for key in tree.keys)
    if tree.kind == "sequence" and not named:
        return (cls or tuple)(items)
    fields = dict(zip(tree.keys, items, strict=True))
    if cls is None:
        return Record(fields)
    if tree.kind == "sequence":
        return cls._make(items)
    if tree.kind == "mapping":
        if dataclasses.is_dataclass(cls):
            return cls(**fields)  # type: ignore[operator]
        return cls(None, fields) if issubclass(cls, defaultdict) else cls(fields)
    instance = object.__new__(cls)
    for name, item in fields.items():
        object.__setattr__(instance, name, item)
    return instance


def updated(target: Any, value: Any) -> Any:
    """Gives the lists, mappings and objects in `target` the contents of `value`, and returns what takes its place."""
    if isinstance(target, (list, tuple)) and isinstance(value, (list, tuple)):
        items = [updated(target[i] if i < len(target) else None, item) for i, item in enumerate(value)]
        if isinstance(target, list):
            target[:] = items
        return target if len(items) == len(target) and all(map(operator.is_, items, target)) else value
    are_mappings = isinstance(value, Mapping) and isinstance(target, MutableMapping)
    if not (are_mappings or isinstance(value, Record) or type(value) is type(target)) or hasattr(target, "shape"):
        return value
    fields = target if isinstance(target, MutableMapping) else _fields(target)
    new = value if isinstance(value, Mapping) else _fields(value)
    if fields is None or new is None:
        return value
    for key in [key for key in fields if key not in new]:
        del fields[key]
    for key, item in list(new.items()):
        kept = updated(fields.get(key), item)
        fields[key] = kept
        if fields is not target:
            object.__setattr__(target, key, kept)
    return target


def _as_number(leaf: Any) -> Any:
    return leaf if type(leaf) in NUMBER_TYPES else leaf.item()


def with_numbers(tree: Tree, dtype_of: Callable[[Tree], str | None]) -> Tree:
    """The tree, in which each int or float that `dtype_of` gives a type for may vary."""
    if tree.kind == "value" and type(tree.value) in NUMBER_TYPES and (dtype := dtype_of(tree)):
        return Tree("number", tree.path, dtype)
    return dataclasses.replace(tree, children=tuple(with_numbers(child, dtype_of) for child in tree.children))


def sketch(tree: Tree) -> str:
    """Such as "(tensor, None)"."""
    if tree.kind == "value":
        return f"{tree.value!r:.40}"
    if tree.kind in ("tensor", "number", "complex"):
        return tree.kind
    named = zip(tree.keys, tree.children, strict=True)
    return f"({', '.join(sketch(c) if isinstance(key, int) else f'{key}={sketch(c)}' for key, c in named):.200})"


def with_order(tree: Tree) -> Tree:
    """The tree, with every mapping in it bound to its order."""
    return dataclasses.replace(tree, children=tuple(map(with_order, tree.children)), ordered=tree.kind == "mapping")


def _value_to_json(value: Any) -> Any:
    return value if type(value) in _PLAIN else {"text": _text(value)}


def _value_from_json(data: Any, known: Mapping[str, Any]) -> Any:
    return known.get(data["text"], Text(data["text"])) if isinstance(data, dict) else data


def to_json(tree: Tree) -> dict[str, Any]:
    data: dict[str, Any] = {"kind": tree.kind, "path": tree.path}
    if tree.kind in ("value", "number"):
        data["value"] = _value_to_json(tree.value)
    elif tree.kind != "tensor":
        data["class"] = tree.class_name
        data["ordered"] = tree.ordered
        data["keys"] = [_value_to_json(key) for key in tree.keys]
        data["children"] = [to_json(child) for child in tree.children]
    return data


def from_json(data: Mapping[str, Any], known: Mapping[str, Any]) -> Tree:
    """`known` holds the classes by name, and the values by repr, that the tree may use. Nothing is imported."""
    kind = data["kind"]
    if kind == "number" and data["value"] in NUMBER_TYPES.values():
        return Tree(kind, data["path"], data["value"])
    if kind in ("tensor", "value"):
        return Tree(kind, data["path"], _value_from_json(data.get("value"), known))
    keys = tuple(_value_from_json(key, known) for key in data["keys"])
    children = tuple(from_json(child, known) for child in data["children"])
    if kind not in ("sequence", "mapping", "object", "complex") or len(keys) != len(children):
        raise ValueError(f"malformed structure at {data['path']!r}")
    cls = BUILTIN_CLASSES.get(data["class"]) or known.get(data["class"])
    return Tree(
        kind, data["path"], None, keys, children, cls if isinstance(cls, type) else None, data["class"], data["ordered"]
    )
