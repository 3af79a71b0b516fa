"""Letting dynamic axes go down to size 1, where the model takes that size."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from .._core.arrays import Array
from .._core.calls.conditions import Condition, axes_in
from .._core.calls.spec import EngineSpec, Guard
from .._core.graph.analysis import Source, dependences, typed
from .._core.graph.graph import Graph
from .._core.graph.shapes import InferredShapes
from ..errors import InputError
from .verifier import TestInput, Verifier


@dataclass(frozen=True)
class Lowered:
    """The spec before and after. `test_inputs` has one for each axis that changed, which the engine must pass."""

    before: EngineSpec
    after: EngineSpec
    test_inputs: Mapping[str, TestInput]

    def suspects(self, failed: TestInput | None) -> frozenset[str]:
        """The axes to raise again after this input failed, or after the build did.

        Batch axes are raised last, because size 1 matters most there.
        """
        if own := frozenset(axis for axis, test_input in self.test_inputs.items() if test_input is failed):
            return own
        sizes = {} if failed is None else self.before.sizes_of(failed.arrays)
        least = {axis: max(2, min(profile[axis][0] for profile in self.before.profiles)) for axis in self.test_inputs}
        small = frozenset(axis for axis in self.test_inputs if sizes.get(axis, 0) < least[axis])
        return small - self.batch_axes or small

    def failing_too(self, failed: TestInput, verifier: Verifier, fails: Callable[[TestInput], bool]) -> frozenset[str]:
        """Tries the axes that come after the one of `failed`, without it, so that one retry can raise them all."""
        axes = list(self.test_inputs)
        first = next((index for index, axis in enumerate(axes) if self.test_inputs[axis] is failed), None)
        if first is None:
            return frozenset()
        seen = [self.before.sizes_of(call) for call in verifier.calls]
        floor = {**self.before.sizes_of(failed.arrays), axes[first]: min(sizes[axes[first]] for sizes in seen)}
        found = set()
        for axis in axes[first + 1 :]:
            if not isinstance(test_input := verifier.probe(self.after, [{**floor, axis: 1}], "size 1"), str):
                found.update([axis] if fails(test_input) else [])
        return frozenset(found)

    @property
    def batch_axes(self) -> set[int | str]:
        return {spec.shape[0] for spec in self.before.inputs if spec.shape}


def lower_minimum(graph: Graph, verifier: Verifier, open_axes: Collection[str], raised: Collection[str]) -> Lowered:
    """Lowers the minimum of each open axis to 1, but for those in `raised`.

    Models often take a shortcut at size 1 that changes nothing, such as no mask for one token. So a condition or a
    guard on shapes that fails only there gets an exception, on any axis.
    """
    engine_spec, test_inputs = graph.engine_spec, {}
    on_shapes = _guards_on_shapes(graph)
    seen = [engine_spec.sizes_of(call) for call in verifier.calls]
    floor = {axis: max(1, min(sizes[axis] for sizes in seen)) for axis in engine_spec.profiles[0]}
    for axis in (axis for axis in floor if axis not in raised):
        candidate, sizes = engine_spec, {**floor, axis: 1}
        if axis in open_axes:
            lowered = tuple({**each, axis: (min(1, each[axis][0]), *each[axis][1:])} for each in engine_spec.profiles)
            candidate = replace(candidate, profiles=lowered)
        candidate = _excepting(candidate, sizes)
        reaches_one = any(each[axis][0] <= 1 for each in candidate.profiles)
        in_question = candidate != engine_spec or on_shapes
        if not (reaches_one and in_question and all(condition.holds(sizes) for condition in candidate.conditions)):
            continue
        if isinstance(test_input := verifier.probe(engine_spec, [sizes], "size 1"), str):
            continue
        shapes = InferredShapes(test_input.arrays).infer(graph)
        failing = _failing_guards(candidate, shapes, on_shapes)
        outputs = zip(engine_spec.outputs, test_input.expected, strict=True)
        is_misshapen = any(shapes.shapes.get(spec.name, want.shape) != want.shape for spec, want in outputs)
        if shapes.conflict or is_misshapen or any(guard.kind == "bound" for guard in failing):
            continue
        guards = (
            replace(each, unless_one=(*each.unless_one, axis)) if each in failing else each for each in candidate.checks
        )
        candidate, floor = replace(candidate, checks=tuple(guards)), sizes
        if candidate != engine_spec:
            engine_spec, test_inputs[axis] = candidate, replace(test_input, must_pass=True)
    return Lowered(graph.engine_spec, engine_spec, test_inputs)


def require_shapes_fit(graph: Graph, arrays: Sequence[Array]) -> None:
    """Raises what a call would, as far as shape inference can tell. The graph's guards are not merged yet."""
    engine_spec, shapes = graph.engine_spec, InferredShapes(arrays).infer(graph)
    for guard in _failing_guards(engine_spec, shapes, _guards_on_shapes(graph)):
        engine_spec.raise_if_failed(engine_spec.checks.index(guard) + 1, [array.shape for array in arrays])
    if shapes.conflict:
        call = engine_spec.show_call([array.shape for array in arrays])
        raise InputError(f"{call}, which the model's layers cannot take: {shapes.conflict}")


def _guards_on_shapes(graph: Graph) -> set[str]:
    """The names of those that test shapes alone, even if the data sizes some other axis of the tensor."""
    if not graph.engine_spec.checks:
        return set()
    model, names = typed(graph), {guard.name for guard in graph.engine_spec.checks}
    sources = dependences(model.graph, graph.weights)
    return {str(v.name) for v in model.graph.outputs if v.name in names and sources[v].value < Source.DATA}


def _failing_guards(engine_spec: EngineSpec, shapes: InferredShapes, names: Collection[str]) -> list[Guard]:
    sizes = engine_spec.sizes_of(shapes.arrays)
    active = [g for g in engine_spec.checks if g.name in names and all(sizes[axis] != 1 for axis in g.unless_one)]
    return [guard for guard in active if (holds := shapes.contents(guard.name)) is not None and not holds.all()]


def _excepting(engine_spec: EngineSpec, sizes: dict[str, int]) -> EngineSpec:
    def relaxed(condition: Condition) -> Condition:
        axis, *others = axes_in(condition.expression) or [""]
        if others or sizes.get(axis) != 1 or condition.holds(sizes):
            return condition
        return replace(condition, expression=["or", condition.expression, ["==", axis, 1]])

    return replace(engine_spec, conditions=tuple(map(relaxed, engine_spec.conditions)))
