"""Custom autograd functions, which the tracer records as opaque nodes and the compiler does not take."""

from __future__ import annotations

import ast
import inspect
import textwrap
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.autograd import Function

from ..decomposing import Patch, patched, scopes_of
from ..decompositions.form import untraced


class _Context:
    """Takes what a `forward` keeps for a backward pass that never comes."""

    def __init__(self, count: int) -> None:
        self.needs_input_grad = (False,) * count

    def _ignore(self, *_: Any) -> None:
        pass

    save_for_backward = save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = _ignore


def _takes_context(function: type[Function]) -> bool:
    return function.setup_context is Function.setup_context


@contextmanager
def traced_functions() -> Iterator[None]:
    """A function with a `symbolic` is exported by that, whatever its `forward` does. Any other is traced through."""
    own = inspect.getattr_static(Function, "apply")

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.jit.is_tracing() or torch.is_grad_enabled():  # The model may want the function's own gradient.
            return own.__get__(None, function)(*args, **kwargs)
        forward = function.forward
        if not hasattr(function, "symbolic"):
            return forward(*[_Context(len(args))] * _takes_context(function), *args, **kwargs)

        def hidden(*args: Any, **kwargs: Any) -> Any:
            with untraced():
                return forward(*args, **kwargs)

        hidden.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
        with mock.patch.object(function, "forward", staticmethod(hidden)):
            return own.__get__(None, function)(*args, **kwargs)

    with mock.patch.object(Function, "apply", classmethod(apply)):
        yield


def _compiled(function: type[Function]) -> Any:
    """Its `forward` as a TorchScript function, less the statements that only keep something in the context."""
    forward = inspect.unwrap(function.forward)
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    if _takes_context(function):
        context = definition.args.args.pop(0).arg

        class WithoutContext(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                keeps = isinstance(node, (ast.Assign, ast.Expr)) and ast.unparse(node).startswith(f"{context}.")
                return ast.Pass() if keeps else self.generic_visit(node)

        WithoutContext().visit(definition)
    scope = types.SimpleNamespace(**{**forward.__globals__, **inspect.getclosurevars(forward).nonlocals})
    unit = torch.jit.CompilationUnit()
    unit.define(ast.unparse(definition), torch._jit_internal.createResolutionCallbackFromEnv(scope))
    return getattr(unit, definition.name)


def _stand_in(value: Any) -> Any:
    """For a function's class or its `apply`. None for anything else."""
    function = value.__self__ if inspect.ismethod(value) and value.__name__ == "apply" else value
    if not (isinstance(function, type) and issubclass(function, Function)) or hasattr(function, "symbolic"):
        return None
    try:
        compiled = _compiled(function)
    except (OSError, RuntimeError):  # That stops the export only if the model calls it.
        return None
    holder = types.ModuleType(function.__name__)
    vars(holder)["apply"] = compiled
    return holder if function is value else compiled


@contextmanager
def compiled_functions(model: nn.Module) -> Iterator[None]:
    """Meanwhile, the globals, closures and attributes through which the model calls one lead to its compiled form."""
    scopes = [*scopes_of(model), *map(vars, model.modules())]
    patches: list[Patch] = [
        (scope, name, new) for scope in scopes for name, old in list(scope.items()) if (new := _stand_in(old))
    ]
    forwards = {inspect.unwrap(type(each).forward) for each in model.modules() if type(each).__module__[:6] != "torch."}
    cells = [cell for forward in forwards for cell in getattr(forward, "__closure__", None) or ()]
    swaps = [(cell, cell.cell_contents, new) for cell in cells if (new := _stand_in(cell.cell_contents))]
    try:
        for cell, _, new in swaps:
            cell.cell_contents = new
        with patched(patches):
            yield
    finally:
        for cell, old, _ in swaps:
            cell.cell_contents = old
