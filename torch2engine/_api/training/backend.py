"""The backend for torch.compile. Each graph that Dynamo captures becomes a decorated module."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..._core.calls.call import Call
from ..._core.options import Options
from ..._core.warn import warn
from ...errors import BuildError, ExportError, InputError, VerificationError, brief
from ..dispatch.dispatcher import IN_PYTORCH
from .building import BuildingDispatcher

_FROM_DYNAMO = ("dynamic_axes", "profiles")


def backend(
    graph: fx.GraphModule, example: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `convert`, but for samples and shapes, which torch.compile decides."""
    known = [name for name in Options.names() if name not in _FROM_DYNAMO]
    if odd := [name for name in options or {} if name not in known] + ["mode"] * (mode not in (None, "default")):
        raise InputError(f"The torch2engine backend does not take {odd[0]!r}. Its options are {known}.")
    defaults: dict[str, Any] = {"fallback": "torch", "refittable": True, "cache": True}
    return _Compiled(_Fragment(graph, example), Options(**{**defaults, **(options or {})}))


def _is_weight(node: fx.Node, value: Any) -> bool:
    named = "_parameters_" in node.name or "_buffers_" in node.name
    return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and named)


class _Fragment(nn.Module):
    """A Dynamo graph as a module. Dynamo passes weights and input sizes as arguments; this holds or derives them."""

    def __init__(self, graph: fx.GraphModule, example: Sequence[Any]) -> None:
        super().__init__()
        self.graph = graph
        self.train(False)
        nodes = graph.graph.find_nodes(op="placeholder")
        fakes = [node.meta.get("example_value", value) for node, value in zip(nodes, example, strict=True)]
        self.weights = {index: node.name for index, node in enumerate(nodes) if _is_weight(node, example[index])}
        tensors = [index for index, fake in enumerate(fakes) if isinstance(fake, Tensor) and index not in self.weights]
        sizes = [(index, axis, size) for index in tensors for axis, size in enumerate(fakes[index].shape)]
        symbolic = [(index, axis, size.node.expr) for index, axis, size in sizes if _is_symbolic(size)]
        places = {symbol: (index, axis) for index, axis, symbol in reversed(symbolic)}
        self.sizes = {i: places[f.node.expr] for i, f in enumerate(fakes) if _is_symbolic(f) and f.node.expr in places}
        self.passed = [index for index in range(len(nodes)) if index not in self.weights and index not in self.sizes]
        self.axes: dict[str, dict[int, str]] = {f"inputs.{self.passed.index(index)}": {} for index in tensors}
        for index, axis, symbol in symbolic:
            self.axes[f"inputs.{self.passed.index(index)}"][axis] = str(symbol)
        results = graph.graph.output_node().args[0]
        outputs = [getattr(node, "meta", {}).get("example_value") for node in results]  # type: ignore[union-attr]
        # Sizes that the graph returns are worked out from those of its inputs.
        self.symbols = {fake.node.expr: index for index, fake in enumerate(fakes) if _is_symbolic(fake)}
        self.numbers = {
            index: value.node.expr
            for index, value in enumerate(outputs)
            if isinstance(value, torch.SymInt) and value.node.expr.free_symbols <= self.symbols.keys()
        }
        made = [value.untyped_storage()._cdata for value in outputs if isinstance(value, Tensor)]
        given = {fake.untyped_storage()._cdata for fake in fakes if isinstance(fake, Tensor)}
        self.returns_views = len(set(made)) < len(made) or bool(given.intersection(made))

    def forward(self, *inputs: Any) -> Any:
        values = dict(zip(self.passed, inputs, strict=True))
        values.update({index: self._buffers[name] for index, name in self.weights.items()})
        values.update({index: values[owner].shape[axis] for index, (owner, axis) in self.sizes.items()})
        outputs = self.graph(*(values[index] for index in range(len(values))))
        return tuple(None if index in self.numbers else value for index, value in enumerate(outputs))


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and not value.node.expr.is_number


class _Compiled:
    def __init__(self, fragment: _Fragment, options: Options) -> None:
        self._fragment, self._options = fragment, options
        self._dispatcher = BuildingDispatcher(_Fragment.forward, replace(options, dynamic_axes=fragment.axes), ())
        self._lock = threading.Lock()
        self._is_given_up = False

    def __call__(self, *args: Any) -> Any:
        fragment, result = self._fragment, IN_PYTORCH
        if torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in args):
            warn(
                "A compiled graph runs in PyTorch, as it needs gradients. For inference, call it under torch.no_grad()."
            )
        elif not self._is_given_up:
            with self._lock, torch.no_grad():
                result = self._on_an_engine(args)
        if result is IN_PYTORCH:
            return fragment.graph(*args)
        sizes = {symbol: args[index] for symbol, index in fragment.symbols.items()} if fragment.numbers else {}
        return tuple(int(fragment.numbers[i].subs(sizes)) if i in fragment.numbers else v for i, v in enumerate(result))

    def _on_an_engine(self, args: Sequence[Any]) -> Any:
        fragment = self._fragment
        try:
            if fragment.returns_views:
                raise ExportError("It returns views, which later code may write through.")
            # Modules of one class share their compiled graphs, so these weights may belong to another instance.
            fragment._buffers.update({name: args[index].detach() for index, name in fragment.weights.items()})
            return self._dispatcher(fragment, Call(*(args[index] for index in fragment.passed)))
        except (ExportError, BuildError, VerificationError, InputError) as error:
            if self._options.fallback == "error":
                raise
            self._is_given_up = True
            warn(f"A compiled graph stays in PyTorch. {brief(str(error))}")
            return IN_PYTORCH
