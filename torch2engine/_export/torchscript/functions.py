"""Custom autograd functions, which the tracer records as opaque nodes and the compiler does not take."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.autograd import Function

from ..decomposing import Patch, patched, scopes_of
from ..decompositions.form import untraced
from ..forms.control_flow import descendants


def _takes_context(function: type[Function]) -> bool:
    return function.setup_context is Function.setup_context


def _hidden(forward: Callable[..., Any]) -> Any:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with untraced() if threading.get_ident() == thread else nullcontext():
            return forward(*args, **kwargs)

    thread = threading.get_ident()
    return staticmethod(run)


@contextmanager
def opaque_forwards() -> Iterator[None]:
    """A function with a `symbolic` is exported by that, so nothing that its `forward` reads needs a guard."""
    with ExitStack() as stack:
        for function in set(descendants(Function)):
            if hasattr(function, "symbolic") and not function.__module__.startswith(("torch.", "torch2engine.")):
                stack.enter_context(mock.patch.object(function, "forward", _hidden(function.forward)))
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
    scope: Any = types.SimpleNamespace(**{**forward.__globals__, **inspect.getclosurevars(forward).nonlocals})
    unit = torch.jit.CompilationUnit()
    unit.define(ast.unparse(definition) + "\n", torch._jit_internal.createResolutionCallbackFromEnv(scope))
    return getattr(unit, definition.name)


def _stand_in(value: Any) -> Any:
    """For a function's class or its `apply`. None for anything else."""
    is_apply = isinstance(value, (types.MethodType, types.BuiltinMethodType)) and value.__name__ == "apply"
    function = value.__self__ if is_apply else value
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
