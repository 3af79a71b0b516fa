"""Finding every node that TensorRT refuses. Its parser names only the first, and its builder often none."""

from __future__ import annotations

import bisect
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from ..._core.arrays import DTYPES, Array
from ..._core.calls.spec import EngineSpec, TensorSpec
from ..._core.graph.analysis import Source, ancestors, dependences, typed
from ..._core.graph.element_types import type_name
from ..._core.graph.graph import Graph, bodies, operands
from ..._core.graph.origin import Origin
from ..._core.storage.files import writing_temporary_files
from ..._runtime.observation import Shapes
from ...errors import Blocker, Error
from .job import Built, Refusal, Settings, run_builder

SEARCH_TIME_LIMIT = 120.0
_REMEDIES = {
    "plugin": (
        "Write this step with standard operators, replace it through torch2engine.register_rewrite, or pass its "
        "TensorRT plugin library in plugins=."
    ),
    "self-consistent": "This layer cannot take some shape in the profile. Narrow the profile, or correct the shapes.",
    "bound >= 0": (
        "The largest size that TensorRT expects for this tensor overflows. Narrow the profile, or clamp "
        "computed sizes to their range."
    ),
    "memory": "Narrow the profile, free GPU memory, or pass a larger workspace=, in bytes.",
    "": (
        "Write this step with other operators, replace it through torch2engine.register_rewrite, or try a newer "
        "TensorRT."
    ),
}
_REPRODUCER_FOLDERS: ContextVar[list[Path]] = ContextVar("REPRODUCER_FOLDERS")


@contextmanager
def removing_unreported_reproducers() -> Iterator[None]:
    """Of the smallest failing graphs that are saved meanwhile, keeps only those that the final error names."""
    folders: list[Path] = []
    token, reported = _REPRODUCER_FOLDERS.set(folders), ""
    try:
        yield
    except Error as error:
        reported = str(error)
        raise
    finally:
        _REPRODUCER_FOLDERS.reset(token)
        for folder in folders:
            if str(folder) not in reported:
                shutil.rmtree(folder, ignore_errors=True)


def find_blockers(
    graph: Graph, refusal: Refusal, settings: Settings, calls: Callable[[], Sequence[Sequence[Array]]], seconds: float
) -> tuple[list[Blocker], bool]:
    """The blockers, and whether the search was complete. `calls` gives inputs at the first profile's three corners."""
    search = _Search(graph, replace(settings, progress=False), calls, seconds)
    blockers: list[Blocker] = []
    outcome: Built | Refusal | None = refusal
    try:
        while isinstance(outcome, Refusal) and search.nodes:
            culprit, outcome = search.culprit(outcome)
            blockers.append(search.describe(culprit, outcome))
            blockers += [search.describe(twin, outcome, reproduce=False) for twin in search.twins(culprit, outcome)]
            outcome = search.attempt(search.nodes)
        blockers += search.unknown_operators_left()
    except TimeoutError:
        return blockers, False
    except KeyboardInterrupt:
        search.remove_reproducers()
        raise
    return blockers, True


class _Search:
    """Builds parts of a graph. What a part reads from outside becomes an input, with the shapes that it had."""

    def __init__(
        self, graph: Graph, settings: Settings, calls: Callable[[], Sequence[Sequence[Array]]], seconds: float
    ) -> None:
        self._model = typed(graph)
        self._graph = graph.edited(self._model)
        self._settings = settings
        self._shapes = Shapes(self._graph, calls)
        self._deadline = time.monotonic() + min(SEARCH_TIME_LIMIT, settings.timeout * 4, seconds)
        self._sources = dependences(self._model.graph, graph.weights)
        self._folder: Path | None = None
        self._reached: set[ir.Node] = set()
        self.nodes = [node for node in self._model.graph if node.op_type != "Constant"]

    def remove_reproducers(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def culprit(self, refusal: Refusal) -> tuple[ir.Node, Refusal]:
        def names(node: ir.Node) -> set[str | None]:
            return {node.name, *(inner.name for body in bodies(node) for inner in body.all_nodes())}

        if named := next((node for node in self.nodes if refusal.node in names(node)), None):
            return named, refusal
        latest = refusal

        def fails(count: int) -> bool:
            nonlocal latest
            outcome = self.attempt(self.nodes[:count])
            latest = outcome if isinstance(outcome, Refusal) else latest
            return isinstance(outcome, Refusal)

        index = bisect.bisect_left(range(1, len(self.nodes)), True, key=fails)  # All of them are known to fail.
        return self.nodes[index], latest

    def twins(self, culprit: ir.Node, refusal: Refusal) -> list[ir.Node]:
        """Takes the culprit out of the search, with the other nodes of an operator that TensorRT does not have."""
        unknown = refusal.lacks_operator
        twins = [node for node in self.nodes if unknown and node is not culprit and node.op_type == culprit.op_type]
        self.nodes = [node for node in self.nodes if node is not culprit and node not in twins]
        return twins

    def unknown_operators_left(self) -> list[Blocker]:
        """Behind an operator whose results have no known shape, nodes can only be asked whether they exist at all."""
        unreached = [node for node in self.nodes if node not in self._reached and not bodies(node)]
        blockers = []
        for node in {(node.domain, node.op_type): node for node in unreached}.values():
            names = [f"input{index}" for index in range(len(node.inputs))]
            alone = ir.node(
                node.op_type, [ir.val(n, ir.DataType.FLOAT, [1]) for n in names], domain=node.domain, name="alone"
            )
            alone.attributes.update(node.attributes)
            body = ir.Graph(
                list(filter(None, alone.inputs)), alone.outputs, nodes=[alone], opset_imports=self._model.opset_imports
            )
            engine_spec = EngineSpec(tuple(TensorSpec(name, "float32", (1,)) for name in names), ())
            outcome = self._build(
                Graph(ir.to_proto(ir.Model(body, ir_version=self._model.ir_version)), {}, engine_spec)
            )
            if isinstance(outcome, Refusal) and (outcome.lacks_operator or outcome.reason == "false"):
                blockers += [self.describe(n, outcome, reproduce=False) for n in unreached if n.op_type == node.op_type]
        return blockers

    def describe(self, node: ir.Node, refusal: Refusal, reproduce: bool = True) -> Blocker:
        origin = Origin.parse(node.doc_string)
        reason = refusal.reason
        cause = "plugin" if refusal.lacks_operator else next(key for key in _REMEDIES if key in reason.lower())
        if cause == "plugin":
            reason = f"{self._settings.variant.title} has no layer or plugin for it"
        elif len(reason) < 12:
            reason = f'TensorRT refuses it, saying only "{reason}"'
        reproducer = self._reproducer(node) if reproduce else ""
        return Blocker(
            node.op_type, reason, _REMEDIES[cause], origin.submodule, origin.location, node.name or "", reproducer
        )

    def _reproducer(self, node: ir.Node) -> str:
        """Saves the node with as few of its ancestors as it takes to fail."""
        lineage = ancestors(list(node.outputs))
        family = [member for member in self.nodes if member in lineage]
        for count in (1, 2, 4, 16, len(family)):
            part = self._part(family[-count:])
            if part is not None and (count >= len(family) or isinstance(self._build(part), Refusal)):
                if self._folder is None:
                    with writing_temporary_files():
                        self._folder = Path(tempfile.mkdtemp(prefix="torch2engine-blockers-"))
                    _REPRODUCER_FOLDERS.get([]).append(self._folder)
                path = self._folder / f"blocker-{len(list(self._folder.glob('*.onnx'))) + 1}.onnx"
                part.save(path)
                return str(path)
        return ""

    def attempt(self, nodes: Collection[ir.Node]) -> Built | Refusal | None:
        part = self._part(nodes)
        return None if part is None else self._build(part)

    def _build(self, part: Graph) -> Built | Refusal:
        left = self._deadline - time.monotonic()
        outcome = run_builder(part, replace(self._settings, timeout=left)) if left > 0 else None
        if outcome is None or (isinstance(outcome, Refusal) and outcome.stage == "timeout"):
            raise TimeoutError
        return outcome

    def _input(self, value: ir.Value) -> tuple[TensorSpec, dict[str, tuple[int, int, int]]] | None:
        """A stand-in for a value whose node is left out."""
        name = str(value.name)
        if not isinstance(value.type, ir.TensorType) or type_name(value.type.dtype) not in DTYPES:
            return None
        shapes = self._shapes.of(name)
        if len(shapes) < 3 and value.shape is not None and value.shape.is_static():
            shapes = [value.shape.numpy()]
        if not shapes or len(set(map(len, shapes))) > 1:
            return None
        sizes = {f"{name}_{axis}": sorted(seen) for axis, seen in enumerate(zip(*shapes, strict=True))}
        ranges = {
            axis: (seen[0], seen[len(seen) // 2], seen[-1]) for axis, seen in sizes.items() if seen[0] != seen[-1]
        }
        shape = tuple(axis if axis in ranges else seen[0] for axis, seen in sizes.items())
        return TensorSpec(name, type_name(value.type.dtype), shape), ranges

    def _part(self, nodes: Collection[ir.Node]) -> Graph | None:
        engine_spec = self._graph.engine_spec
        specs, profile = list(engine_spec.inputs), dict(engine_spec.profiles[0])
        chosen, kept, cut = set(nodes), set(), set()
        for node in self._model.graph:
            outside = [v for v in operands(node) if v.producer() not in kept and v.producer() and v.name not in cut]
            sizing = self._sources[node.outputs[0]].value <= Source.INPUT_SHAPES and not (node.domain or bodies(node))
            # Arithmetic on shapes comes along, as TensorRT could not take its results as ordinary inputs.
            if node not in chosen and not (sizing and (node in self.nodes or node.op_type == "Constant")):
                continue
            stand_ins = [self._input(value) for value in dict.fromkeys(outside)]
            if all(stand_ins):
                kept.add(node)
                for spec, ranges in filter(None, stand_ins):
                    specs.append(spec)
                    cut.add(spec.name)
                    profile.update(ranges)
        self._reached = kept
        needed = ancestors([value for node in chosen & kept for value in node.outputs]) & kept
        ends = {v.name for node in chosen & kept for v in node.outputs if not needed & set(v.consumers()) and v.name}
        model = self._graph.edit()
        values = {value.name: value for node in model.graph for value in node.outputs}
        model.graph.outputs[:] = [value for name, value in values.items() if name in ends]
        if not ends:
            return None
        for spec in specs[len(engine_spec.inputs) :]:
            stand_in = ir.Value(name=spec.name, type=values[spec.name].type, shape=ir.Shape(spec.shape))
            values[spec.name].replace_all_uses_with(stand_in)
            values[spec.name].name = spec.name + ".replaced"
            model.graph.inputs.append(stand_in)
        model = self._graph.edited(model).edit()
        model.graph.inputs[:] = [value for value in model.graph.inputs if value.uses()]
        return self._graph.edited(model, engine_spec=EngineSpec(tuple(specs), (), (profile,), engine_spec.values))
