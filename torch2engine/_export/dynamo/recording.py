"""What is done around each torch call while torch.export traces."""

from __future__ import annotations

import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..._core.graph.origin import Origin, user_location
from .origins import set_origin
from .sizes import SizeNames

BINDINGS = "torch2engine.bindings"  # Which symbols a node defines. torch forgets those that it has assumed a value for.
_QUERIES = {"size", "dim", "numel", "is_floating_point", "is_complex"}


class Recorder(TorchFunctionMode):
    """Notes the origin of each node and each guard, and keeps the formulas of sizes short.

    torch's own stack traces name only lines of a `forward`, and not those of the functions that it calls.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = SizeNames()
        self.origins: dict[int, Origin] = {}  # Of torch's guards and assertions, by their ids.
        self.least_sizes: dict[Any, int] = {}  # What each operator claimed of the size that it gives, by its symbol.
        self._paths = {id(module): path for path, module in model.named_modules()}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # Inside torch.cond and its like.
            return func(*args, **kwargs)
        tracing, faking = get_proxy_mode(), torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if getattr(func, "__name__", "") in _QUERIES or tracing is None or faking is None:
            return func(*args, **kwargs)
        nodes, environment = tracing.tracer.graph.nodes, faking.shape_env
        self._place_assumptions(environment, None)
        count = len(nodes)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not _is_alias(result, (args, kwargs)):
            result = self.names.shortened(result)
        origin = self._origin()
        self._place_assumptions(environment, origin)
        for node in itertools.islice(reversed(nodes), len(nodes) - count):
            set_origin(node, origin)
            node.meta[BINDINGS] = bindings = node.meta.get("unbacked_bindings")
            for symbol in bindings or ():
                if (least := environment.var_to_range[symbol].lower) > 0 and symbol not in self.names.formulas:
                    self.least_sizes[symbol] = least
        return result

    def _origin(self) -> Origin:
        """The submodule is the innermost that was called as a module, as with TorchScript."""
        frames = list(traceback.walk_stack(sys._getframe()))
        called = (id(frame.f_locals["self"]) for frame, _ in frames if frame.f_code is nn.Module._call_impl.__code__)
        submodule = next((self._paths[module] for module in called if module in self._paths), "")
        return Origin(submodule, user_location((frame.f_code.co_filename, line) for frame, line in frames))

    def _place_assumptions(self, environment: Any, origin: Origin | None) -> None:
        """Notes where the new ones come from. Without an origin, Python made them between two calls, as by an `if`."""
        if len(environment.guards) + environment.num_deferred_runtime_asserts == len(self.origins):
            return
        for each in (*environment.guards, *itertools.chain(*environment.deferred_runtime_asserts.values())):
            if id(each) not in self.origins:
                frames = each.stack.summary() if hasattr(each, "stack") else [each.sloc.framework_loc]
                lines = [(f.filename, f.lineno) for f in reversed(frames) if isinstance(f, traceback.FrameSummary)]
                self.origins[id(each)] = origin or Origin(self._origin().submodule, user_location(lines))


def _is_alias(result: Tensor, arguments: Any) -> bool:
    """A copy of one would not pass writes on."""
    core: Any = torch._C
    return any(isinstance(each, Tensor) and core._is_alias_of(result, each) for each in tree_leaves(arguments))
