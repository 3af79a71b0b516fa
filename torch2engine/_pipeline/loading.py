"""From a file to running parts, with a plan that fits this machine. Imports no torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._core.arrays import Array
from .._core.calls.signature import Signature
from .._core.gpu.tensorrt import VARIANTS
from .._core.graph.graph import Graph
from .._core.graph.overlap import racing_operands
from .._core.options import Options
from .._core.program import Part, Program
from .._core.storage.archive import load_program
from .._core.storage.cache import Cache, digest, environment
from .._core.storage.files import PathLike, is_plan, opened
from .._core.storage.spool import spooled
from .._core.warn import warn
from .._runtime.executor import Executor
from .._runtime.on_tensorrt import TensorRTExecutor
from .._runtime.plans import program_of_plan
from ..errors import BuildError, LoadError
from .raw_plans import Start, with_raw_plan


@dataclass
class Starter:
    """`start` makes a part's executor on `gpu`, and `run` calls one with NumPy arrays."""

    path: PathLike
    gpu: int | None
    options: Options
    start: Callable[[Part], Executor]
    run: Callable[[Executor, Sequence[Array]], Sequence[Array]]
    _rebuilt_because: list[str] = field(default_factory=list)

    def start_all(self, program: Program, start_raw: Start | None = None) -> tuple[Program, list[Executor]]:
        """`start_raw` is for checking a raw plan that is built later."""
        started = [self._start(program, number) for number in range(len(program.parts))]
        self._rebuilt_because += [reason for _, _, reason in started if reason]
        tolerance = program.report.tolerance
        parts = [with_raw_plan(part, self.gpu, self.options, tolerance, start_raw) for part, _, _ in started]
        return replace(program, parts=parts), [executor for _, executor, _ in started]

    def warn(self) -> None:
        """Once for a file, however many engines it holds."""
        if self._rebuilt_because:
            message = (
                f"{self._rebuilt_because[0]} It was rebuilt from the graph in {self.path}. A file that is "
                "converted and saved on this machine loads without that."
            )
            warn(message)
        if self.gpu is None and self.options.backend == "auto":
            message = "No GPU was found, so calls run the graph on ONNX Runtime's CPU provider."
            warn(message)

    def _start(self, program: Program, number: int) -> tuple[Part, Executor, str | None]:
        """The part, what runs it, and why it had to be rebuilt, if it had."""
        part = program.parts[number]
        engine = part.engine
        if self.gpu is None and not part.graph.lacks_graph:
            return part, self.start(part), None
        here = " and ".join(f"{f.title} {f.load().__version__}" for f in VARIANTS.values() if f.installed)
        if engine is None:
            reason = "The file holds no plan."
        elif self.gpu is None or not engine.variant.installed:
            lacks = "no GPU is in use" if self.gpu is None else "that is not installed"
            reason = f"The plan was built with {engine.built_with}, and {lacks} (installed: {here or 'no TensorRT'})."
        elif program.layout is not None and not engine.refittable and part.graph.weights and not part.graph.lacks_graph:
            reason = "The plan was built without a GPU, and so cannot be refitted."
        elif engine.variant.has_races and _may_race(part.graph):
            reason = "The plan has kernels that may race, and so give wrong results."
        else:
            try:
                return part, self.start(part), None
            except LoadError as error:
                reason = f"{str(error).rstrip('.')}."
        if part.graph.lacks_graph:
            raise LoadError(
                f"{reason} {self.path} has no graph to run or rebuild instead. "
                "Load it where it was built, or save it with its graph."
            )
        return self._rebuilt(program, number, reason)

    def _rebuilt(self, program: Program, number: int, reason: str) -> tuple[Part, Executor, str | None]:
        from .._build.builder.choice import choose_variant  # Only now is the builder needed.

        part, cache = program.parts[number], Cache.of(self.options.cache)
        setting = environment(choose_variant(self.gpu), self.gpu, self.options.plugin_paths)
        key = digest([], [program.checksum, number, setting])
        cached = cache and cache.get(key)
        if cached and (engine := cached.parts[0].engine):
            graph = replace(part.graph, engine_spec=engine.graph.engine_spec)
            revived = replace(part, graph=graph, engine=replace(engine, graph=graph))
            try:
                return revived, self.start(revived), None
            except LoadError:
                pass  # It is replaced below.
        from .rebuild import check_test_case, rebuild

        try:
            part = rebuild(part, self.gpu, replace(self.options, refittable=program.layout is not None))
        except BuildError as error:
            raise LoadError(f"{reason} Rebuilding it failed too: {error.summary}", error.blockers) from error
        executor = self.start(part)
        assert isinstance(executor, TensorRTExecutor) and part.engine is not None
        checked = check_test_case(part, lambda arrays: self.run(executor, arrays), program.report.tolerance)
        part = replace(part, engine=replace(part.engine, kernels=spooled(executor.kernels)))
        if cache is not None:
            cache.put(key, Program([replace(part, test_case=None)], program.report), graph=False)
        return (
            part,
            executor,
            reason + ("" if checked else " The new engine could not be checked against stored outputs."),
        )


def _may_race(graph: Graph) -> bool:
    """Only a plan from a release without `unfused_operands` can."""
    return not graph.lacks_graph and "unfused_operands" not in graph.rewrites and bool(racing_operands(graph))


def read_program(path: PathLike, known: Mapping[str, Any], gpu: int | None, plugins: tuple[str, ...]) -> Program:
    """A .t2e file, or a raw plan."""
    with opened(path) as file:
        plan = file.read() if is_plan(file) else None
    return load_program(path, known) if plan is None else program_of_plan(path, plan, gpu, plugins)


def with_imported_classes(program: Program, known: Mapping[str, Any]) -> Program:
    """A model's own code has imported the classes of its arguments and results. Nothing is imported here."""
    signature, found = program.signature, dict(known)
    for tree in (tree for top in (*signature.arguments.values(), signature.result) for tree in top.walk()):
        home, _, name = tree.class_name.rpartition(".")
        cls = getattr(sys.modules.get(home), "__dict__", {}).get(name)
        wanted = {"mapping": Mapping, "sequence": (tuple, list)}.get(tree.kind, object)
        if isinstance(cls, type) and issubclass(cls, wanted):  # type: ignore[arg-type]
            found[tree.class_name] = cls
    return replace(
        program, parts=[replace(program.parts[0], signature=Signature.from_json(signature.to_json(), found))]
    )
