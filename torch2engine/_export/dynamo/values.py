"""The example's value for each symbol that data decides, so that Python can branch on it while torch.export traces.

torch then takes the example's way, and records an assertion. Its own source of these values, real tensor propagation,
compares each view's offset with the real one, and so freezes the sizes that the offset comes from.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import key_get


class _ExampleValues(dict[Any, Any]):
    """torch asks whether this table has anything before it reads it. The graph so far is run only then."""

    def __init__(self, tracer: Any, tensors: Sequence[torch.Tensor], worker: ThreadPoolExecutor) -> None:
        super().__init__()
        self._tracer, self._worker = tracer, worker
        placeholders = tracer.graph.find_nodes(op="placeholder")
        self._results: dict[torch.fx.Node, Any] = dict(zip(placeholders, tensors, strict=False))
        self._seen: set[torch.fx.Node] = set(placeholders)
        self._is_open = len(placeholders) == len(tensors)

    def __bool__(self) -> bool:
        self.catch_up()
        return len(self) > 0

    def catch_up(self) -> None:
        """Runs the graph as far as its last symbol without a value."""
        if not self._is_open:
            return
        waiting = [node for node in self._tracer.graph.nodes if node not in self._seen]
        while waiting and all(symbol in self for symbol in waiting[-1].meta.get("unbacked_bindings") or ()):
            waiting.pop()
        # A failure leaves the later symbols without values, and torch.export then names the line that needs one.
        if waiting and self._worker.submit(self._run, waiting).exception() is not None:
            self.close()

    def close(self) -> None:
        self._is_open = False
        self._results.clear()

    def _run(self, nodes: Sequence[torch.fx.Node]) -> None:
        for node in nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._results.__getitem__)
            target: Any = node.target
            with torch.no_grad():
                is_constant = node.op == "get_attr"
                result = _attribute(self._tracer.root, target) if is_constant else target(*args, **kwargs)
            self._results[node] = result
            self._seen.add(node)
            for symbol, path in (node.meta.get("unbacked_bindings") or {}).items():
                self.setdefault(symbol, sympy.sympify(key_get(result, path)))


def _attribute(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


@contextmanager
def example_values(environment: Any, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """`tensors` are the real ones behind the graph's inputs: the parameters, the buffers and the call's own."""
    tracing: Any = get_proxy_mode()
    with ThreadPoolExecutor(1) as worker:  # A thread of its own is outside all the modes that tracing has entered.
        values = _ExampleValues(tracing.tracer, tensors, worker)
        environment.real_tensor_prop_unbacked_vals = values
        try:
            yield
            values.catch_up()  # Decomposing the program may need the rest.
        finally:
            values.close()
