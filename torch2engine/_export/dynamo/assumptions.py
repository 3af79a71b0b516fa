"""What torch.export assumed of shapes and data, which its ONNX graph forgets.

An assumption on the inputs' axes becomes a condition of the spec. Any other becomes a guard that the graph computes.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx.experimental.symbolic_shapes import CallMethodKey, canonicalize_bool_expr, resolve_unbacked_bindings
from torch.utils._pytree import SequenceKey

from ..._core.calls.conditions import Condition, Expression
from ..._core.calls.spec import Guard, TensorSpec
from ..._core.graph.ops import FLOAT, INT64, Ops, fresh_names
from ..._core.graph.origin import Origin
from ...errors import ExportError
from ..job import guard_at
from .expressions import translate, write
from .operators import define, op
from .origins import origin_of
from .recording import BINDINGS, Recorder
from .sizes import read_size

_MOST_TERMS = 300  # In a condition, which Python evaluates and an error message shows.
_VALUE = -1  # In place of an axis.
_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


def _observed(x: torch.Tensor, axis: int, symbol: str) -> torch.Tensor:
    return x.new_zeros((), dtype=torch.float32 if axis == _VALUE and x.is_floating_point() else torch.int64)


def _observed_in_onnx(x: ir.Value, axis: int, symbol: str) -> Any:
    if axis != _VALUE:
        return op.Gather(op.Shape(x), op.Constant(value_int=axis))
    return op.Cast(op.Squeeze(x), to=FLOAT if x.dtype and x.dtype.is_floating_point() else INT64)


# Marks the size or the value that a symbol stands for. It reads the tensor, as torch may have replaced the symbol
# by what it assumed of it.
_observe = define("observe(Tensor x, int axis, str symbol) -> Tensor", _observed, _observed, _observed_in_onnx)
torch.fx.node.has_side_effect(_observe)


@dataclass(frozen=True)
class _Assumption:
    formula: Any
    origin: Origin
    kind: str = "branch"
    outcome: str = ""


class Assumptions:
    """Those of one export. `axes` has the axis that each of the inputs' symbols stands for."""

    def __init__(
        self,
        program: torch.export.ExportedProgram,
        inputs: Sequence[TensorSpec],
        axes: Mapping[Any, str],
        recorder: Recorder,
    ) -> None:
        user_inputs = set(program.graph_signature.user_inputs)
        placeholders = program.graph.find_nodes(op="placeholder")
        tensors = [node.meta["val"] for node in placeholders if node.name in user_inputs]
        self._environment: Any = tensors[0].fake_mode.shape_env if tensors else None
        self._inputs, self._axes, self._recorder = inputs, axes, recorder
        self._sizes = [
            (axis, size)
            for spec, tensor in zip(inputs, tensors, strict=True)
            for axis, size in zip(spec.shape, tensor.shape, strict=True)
            if isinstance(axis, str)
        ]
        self._exposed: list[str] = []
        self._marked: dict[Any, Origin] = {}
        self._facts: set[Any] = set()
        self._items: list[Any] = []
        self._in_graph: set[Any] = set()
        self._added: list[_Assumption] = []

    def mark_symbols(self, program: torch.export.ExportedProgram) -> None:
        """Adds a node for each size or value that data decides. Otherwise one that only a branch read would be lost."""
        for module in program.graph_module.modules() if self._environment else ():
            for node in list(module.graph.nodes):
                if node.meta.get(BINDINGS):
                    node.meta["unbacked_bindings"] = node.meta.pop(BINDINGS)
                bindings = resolve_unbacked_bindings(self._environment, node.meta.get("unbacked_bindings")) or {}
                for symbol, path in bindings.items():
                    self._facts.update(map(canonicalize_bool_expr, _facts(node, path, symbol)))
                    if symbol not in self._marked and _mark(node, path, str(symbol)):
                        self._marked[symbol] = origin_of(node)
                        self._items += [symbol] if node.target in _ITEMS and symbol.is_integer else []
            module.recompile()

    def mark_remaining_sizes(self, program: torch.export.ExportedProgram) -> None:
        """Marks the sizes that only decomposing gave a symbol, and notes which symbols the graph's values have."""
        for node in (node for module in program.graph_module.modules() for node in list(module.graph.nodes)):
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else [value]):
                if not isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)):
                    continue
                formula = self._renamed(size.node._expr)
                self._in_graph |= formula.free_symbols
                is_new = formula.is_Symbol and formula not in self._marked and formula not in self._axes
                if is_new and isinstance(value, torch.Tensor) and node.op == "call_function":
                    path: Any = (CallMethodKey("size"), SequenceKey(axis))
                    self._facts.update(map(canonicalize_bool_expr, _facts(node, path, formula)))
                    _mark(node, path, str(formula))
                    self._marked[formula] = origin_of(node)

    def expose_marks(self, program: torch.export.ExportedProgram) -> None:
        """Adds the marks to the program's outputs, for `resolve` to take them from there."""
        marks, output = program.graph.find_nodes(op="call_function", target=_observe), program.graph.output_node()
        self._exposed = [mark.args[2] for mark in marks]
        output.args = ((*output.args[0], *marks),)
        specs = (OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(mark.name), None) for mark in marks)
        program.graph_signature.output_specs.extend(specs)
        program.graph_module.recompile()

    def resolve(self, model: ir.Model) -> tuple[tuple[Condition, ...], tuple[Guard, ...]]:
        """Each guard's flag is added to the outputs of `model`, the program's ONNX form."""
        conditions: dict[str, Condition] = {}
        guards: dict[str, Guard] = {}
        on_axes = self._on_axes()
        names = {**{symbol: str(symbol) for symbol in self._marked}, **self._axes}
        ops = Ops(model.opset_imports[""], fresh_names(model))
        value_of = self._values(model, ops)
        for condition in self._of_input_sizes():
            conditions.setdefault(repr(condition.expression), condition)
        assumed = [(each, self._renamed(each.formula)) for each in self._all()]
        stated = self._facts | {formula for _, formula in assumed}
        for each, formula in assumed:
            if formula in self._facts or _follows(formula, stated, self._recorder.names.formulas):
                continue
            if not each.outcome and formula.free_symbols - names.keys() - self._in_graph:
                continue  # It is about an offset in memory, or a value from a trial run. The graph has neither.
            if formula.free_symbols <= on_axes.keys():
                expression = translate(formula, on_axes)
                origin = "assumed by torch.export" + f" at {each.origin.location}" * bool(each.origin.location)
                conditions.setdefault(repr(expression), Condition(expression, origin))
            elif repr(expression := translate(formula, names)) not in guards:
                latest = [origin for symbol, origin in self._marked.items() if symbol in formula.free_symbols][-1]
                place = each.origin if each.origin.location else latest
                outcome = each.outcome or f"relied on {formula}"
                guards[repr(expression)] = guard_at(place, len(guards), each.kind, outcome)
                first = len(ops.nodes)
                model.graph.outputs.append(ops.Reshape(write(expression, ops, value_of), [1]))
                for node in ops.nodes[first:]:
                    node.doc_string = place.doc
        model.graph.extend(ops.nodes)
        return tuple(each for each in conditions.values() if not _is_trivial(each.expression)), tuple(guards.values())

    def require(self, formula: Any, location: str) -> None:
        """Adds an assumption that only Python's doubles can test, and so must be on the inputs' axes."""
        if not self._renamed(formula).free_symbols <= self._on_axes().keys():
            raise ExportError(
                f"The code at {location or 'an unknown place'} rounds a float that depends on the data. TensorRT has "
                "no float64, and could round it the other way. Use integer arithmetic, or a tensor."
            )
        self._added.append(_Assumption(formula, Origin(location=location)))

    def _on_axes(self) -> dict[Any, Expression]:
        """The symbols that can be written briefly in terms of the inputs' axes."""
        known: dict[Any, Expression] = dict(self._axes)
        for symbol, formula in self._recorder.names.formulas.items():
            if formula.free_symbols <= known.keys():
                try:
                    expression = translate(formula, known)
                except ExportError:
                    continue
                if _terms(expression) <= _MOST_TERMS:
                    known[symbol] = expression
        return known

    def _renamed(self, formula: Any) -> Any:
        """Decomposing the program makes its symbols anew, and notes which of the first ones each is."""
        return formula.xreplace(self._environment.unbacked_renamings)

    def _of_input_sizes(self) -> Iterator[Condition]:
        for axis, size in self._sizes:
            if isinstance(size, int):
                yield Condition(["==", axis, size], "the exporter fixed this axis")
            elif size.node.expr.free_symbols <= self._axes.keys():
                yield Condition(["==", axis, translate(size.node.expr, self._axes)], "the exporter tied this axis")

    def _all(self) -> list[_Assumption]:
        if not self._environment:
            return []
        origins = collections.defaultdict(Origin, self._recorder.origins)
        found = [_Assumption(guard.expr, origins[id(guard)]) for guard in self._environment.guards]
        for assertions in self._environment.deferred_runtime_asserts.values():
            found += (_of_assertion(assertion, origins[id(assertion)]) for assertion in assertions)
        return [*found, *self._of_ranges([each.formula for each in found]), *self._added]

    def _of_ranges(self, stated: Sequence[Any]) -> Iterator[_Assumption]:
        """The bounds on symbols that nothing in `stated` accounts for. A model or an operator can set one outright."""
        limits: list[Any] = [(symbol, least, None) for symbol, least in self._recorder.least_sizes.items()]
        for symbol in (*self._axes, *self._items):
            bounds = self._environment.var_to_range[symbol]
            limits.append((symbol, None if symbol in self._axes and bounds.lower <= 1 else bounds.lower, bounds.upper))
        for symbol, low, high in limits:
            alone = [formula for formula in stated if formula.free_symbols == {symbol}]
            for bound, relation, step in ((low, sympy.Ge, -1), (high, sympy.Le, 1)):
                if (
                    not isinstance(bound, sympy.Integer)
                    or abs(bound) >= 2**31
                    or symbol in self._environment.replacements
                ):
                    continue
                if all(formula.xreplace({symbol: bound + step}) is not sympy.false for formula in alone):
                    yield _Assumption(canonicalize_bool_expr(relation(symbol, bound)), Origin())

    def _values(self, model: ir.Model, ops: Ops) -> Any:
        """A function that gives the ONNX value of a symbol or an axis, by its name."""
        marks = {name: model.graph.outputs.pop() for name in reversed(self._exposed)}
        places = {
            axis: (value, index)
            for spec, value in zip(self._inputs, model.graph.inputs, strict=True)
            for index, axis in enumerate(spec.shape)
        }

        @functools.cache
        def value_of(name: str) -> ir.Value:
            if name in places:
                return ops.Gather(ops.Shape(places[name][0]), places[name][1])
            if name not in marks:
                raise ExportError(
                    "torch.export assumed something of a value inside a branch or a loop of the graph, where a "
                    "call cannot check it. Read sizes and .item() outside torch.cond and torch.while_loop."
                )
            return marks[name]

        return value_of


def _mark(node: Any, path: Sequence[Any], symbol: str) -> bool:
    """`path` leads from the node's result to the symbol. One that stands for a stride or an offset gets no mark."""
    graph, source = node.graph, node
    if node.target in _ITEMS or node.target is read_size:
        source, axis = node.args[0], node.args[1] if node.target is read_size else _VALUE
    elif len(path) >= 2 and getattr(path[-2], "name", None) == "size":
        axis = path[-1].idx
        for key in path[:-2]:
            if not isinstance(key, SequenceKey):
                return False
            with graph.inserting_after(source):
                item = graph.call_function(operator.getitem, (source, key.idx))
            item.meta = {**_notes(node), "val": source.meta["val"][key.idx]}
            source = node = item
    else:
        return False
    with graph.inserting_after(node):
        mark = graph.call_function(_observe, (source, axis, symbol))
    with source.meta["val"].fake_mode:
        mark.meta = {**_notes(node), "val": _observed(source.meta["val"], axis, symbol)}
    return True


def _facts(node: Any, path: Sequence[Any], symbol: Any) -> Iterator[Any]:
    """What is true of an operator's result in any case, and so needs no guard."""
    if node.target not in _ITEMS:
        yield symbol >= 0
    elif node.args[0].meta["val"].dtype == torch.bool:
        yield from (symbol >= 0, symbol <= 1)
    elif node.args[0].target is torch.ops.aten.clamp.default:
        bounds = zip((sympy.Ge, sympy.Le), node.args[0].args[1:], strict=False)
        yield from (relation(symbol, bound) for relation, bound in bounds if isinstance(bound, int))
    if node.target is torch.ops.aten.slice.Tensor and isinstance(path[-1], SequenceKey):
        whole = node.args[0].meta["val"].shape[path[-1].idx]
        yield from (
            symbol <= size for size in ([whole] if isinstance(whole, int) else [whole.node.expr, whole.node._expr])
        )


def _notes(node: torch.fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in ("nn_module_stack", "stack_trace", "torch_fn") if key in node.meta}


def _of_assertion(assertion: Any, origin: Origin) -> _Assumption:
    """Where the example's values decided, torch's message ends in the value that it read."""
    message = str(assertion.msg)
    if not message.startswith("propagate_real_tensors"):
        return _Assumption(assertion.expr, origin)
    read = message.rpartition(" == ")[2]
    if read in ("True", "False"):
        return _Assumption(assertion.expr, origin, "branch", f"was {read}")
    return _Assumption(assertion.expr, origin, "value", f"read the value {read} from a tensor")


def _follows(formula: Any, stated: Set[Any], formulas: Mapping[Any, Any]) -> bool:
    """Whether algebra or another assumption proves it. torch misses some of these, such as `3*a*b % (a*b) == 0`."""
    if isinstance(formula, sympy.Or):
        return any({part, getattr(part, "reversed", part)} & stated for part in formula.args)
    if isinstance(formula, sympy.Le):
        return type(formula.lhs).__name__ == "Min" and formula.rhs in formula.lhs.args
    if not isinstance(formula, sympy.Eq):
        return False
    gap = (formula.lhs - formula.rhs).xreplace(formulas)
    remainder = gap if type(gap).__name__ in ("Mod", "PythonMod") else None
    parts = remainder.args if remainder is not None else (gap,)
    unknowns = {term: sympy.Dummy() for part in parts for term in part.atoms(sympy.core.function.Application)}
    first, *divisor = (part.xreplace(unknowns) for part in parts)
    if divisor:
        return bool(sympy.cancel(first / divisor[0]).is_Integer)
    return bool(sympy.expand(first) == 0)


def _terms(expression: Expression) -> int:
    return sum(map(_terms, expression)) if isinstance(expression, list) else 1


def _is_trivial(expression: Expression) -> bool:
    return expression is True or (
        isinstance(expression, list) and expression[0] == "==" and expression[1] == expression[2]
    )
