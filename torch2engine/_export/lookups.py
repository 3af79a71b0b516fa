"""Traced numbers that the model turns into text, or looks up in a dict or a set. No operator shows that to a tracer.

Such a number is guarded, unless the text is only a message, or the table is a cache that this very call fills.
"""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import nn

from .._core.graph.origin import user_location

_TABLES = (dict, set, frozenset)
_LONGEST_TABLE = 1000


@dataclass(frozen=True)
class Lookup:
    """The tables that a line of the model can reach by name, and their lengths when it ran."""

    tables: list[Any]
    lengths: list[int]

    @classmethod
    def at(cls, frame: FrameType) -> Lookup:
        code = frame.f_code
        named = [*frame.f_locals.values(), *map(frame.f_globals.get, code.co_names), *code.co_consts]
        owners = [vars(each) for each in named if isinstance(getattr(each, "__dict__", None), dict)]
        owners += [dict(vars(type(each))) for each in named if isinstance(each, nn.Module)]
        for _ in range(2):  # As in `self.config.table`.
            inner = [owner[name] for owner in owners for name in code.co_names if name in owner]
            named += inner
            owners = [vars(each) for each in inner if isinstance(getattr(each, "__dict__", None), dict)]
        named.append(_written_out(code, frame.f_lineno))
        tables = list({id(each): each for each in named if isinstance(each, _TABLES)}.values())
        return cls(tables, list(map(len, tables)))

    @property
    def fills_a_cache(self) -> bool:
        """Ask once the call has ended."""
        return any(len(table) > length for table, length in zip(self.tables, self.lengths, strict=True))

    def keys(self) -> set[int | float]:
        """The numbers in the keys of the tables. Those that hold tensors are caches, where a miss changes nothing."""
        plain = (each for each in self.tables if not (isinstance(each, dict) and _holds_tensors(each)))
        keys = (key for table in plain if len(table) <= _LONGEST_TABLE for key in table)
        parts = (part for key in keys for part in (key if isinstance(key, tuple) else [key]))
        return {part for part in parts if type(part) in (int, float, bool)}

    def is_too_long(self) -> bool:
        return any(len(each) > _LONGEST_TABLE and type(next(iter(each))) is int for each in self.tables)


@functools.lru_cache(maxsize=1024)
def _written_out(code: CodeType, line: int) -> frozenset[Any] | None:
    """The constants that may be keys of a dict or a set that this line builds, as in `{8: 3.0}.get(size)`."""
    steps = list(dis.get_instructions(code))
    built = [step.positions for step in steps if step.opname in ("BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SET")]
    spans = [range(at.lineno, at.end_lineno + 1) for at in built if at and at.lineno and at.end_lineno]
    lines = {number for span in spans if line in span for number in span}
    constants = [
        step.argval
        for step in steps
        if step.opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT"))
        and step.positions
        and step.positions.lineno in lines
    ]
    return frozenset(part for each in constants for part in (each if isinstance(each, tuple) else [each])) or None


def _holds_tensors(table: dict[Any, Any]) -> bool:
    items = (item for value in table.values() for item in (value if isinstance(value, (tuple, list)) else [value]))
    return any(hasattr(item, "shape") for item in items)


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("sympy", "torch")
    return not is_library and bool(user_location([(frame.f_code.co_filename, 0)]))


def is_only_a_message(frame: FrameType) -> bool:
    """Whether the text that this line makes goes only into an assertion, an error, or a call such as `print`."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    if not source or frame.f_code.co_name == "<lambda>":  # It has no statement to look at.
        return bool({"_assert", "AssertionError", "print", "warn"} & set(frame.f_code.co_names))
    return _is_only_a_message(source, frame.f_lineno)


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has changed since it was imported.
        return ast.Module([], [])


@functools.lru_cache(maxsize=1024)
def _is_only_a_message(source: str, line: int) -> bool:
    around = [
        node
        for node in ast.walk(_parsed(source))
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not around or _discards(statement := around[-1]):
        return bool(around)
    targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
    function = next((node for node in reversed(around) if isinstance(node, ast.FunctionDef)), None)
    if function is None or not isinstance(targets[0], ast.Name) or not isinstance(statement, _ASSIGNMENTS):
        return False
    return all(map(_discards, _statements_reading(function, targets[0].id)))


_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)


def _discards(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        name = getattr(statement.value.func, "attr", "")
        return not name.endswith("_") and name not in ("append", "extend", "insert", "add", "update")
    return isinstance(statement, (ast.Assert, ast.Raise))


def _statements_reading(node: ast.AST, name: str, statement: Any = None) -> Iterator[ast.stmt]:
    if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
        yield statement
    for child in ast.iter_child_nodes(node):
        yield from _statements_reading(child, name, node if isinstance(node, ast.stmt) else statement)
