"""A conversion from top to bottom: describe the call, make one engine or several, measure, and wrap."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from .._build.builder.choice import choose_variant
from .._build.builder.diagnosis import removing_unreported_reproducers
from .._core.calls.call import Call, collect_calls
from .._core.calls.spec import corner
from .._core.garbage import collecting_rarely
from .._core.gpu.tensorrt import RTX
from .._core.options import Options
from .._core.program import Basis, Program
from .._core.progress import Clock, progress_display
from .._core.retry import Budget, Strategy, search
from .._core.storage.files import reporting_a_full_disk
from .._core.warn import warn
from .._export.describe import Source, described
from .._export.exporters import KEEPING_NUMBERS
from .._runtime.pytorch.executors import executor_for, on_arrays, torch_device
from .._runtime.pytorch.hybrid import private_copy
from .._runtime.pytorch.model_state import layout_of
from .._verify.findings import warnings_for
from ..errors import BuildError, ExportError, VerificationError
from ..runtime import EngineModule
from .caching import EngineCache, graph_digest
from .constants import constants_of
from .failures import reporting_failure
from .parts.fallback import convert_in_parts
from .raw_plans import with_raw_plan
from .results import Converted, Target
from .speed_up import measure
from .stages import Stages
from .tuning import tuned

_SAMPLES_FOR_REFITS = 4
_SIZES_TRIED = 4096


def convert_now(model: Any, example: Any, samples: Iterable[Any] | None, options: Options) -> EngineModule:
    """For calls of one kind, without state."""
    module, shortfalls = convert_kind(model, collect_calls(example, samples), options, Budget(options.time_budget))
    if shortfalls:
        warn(" ".join(shortfalls))
    return module


def convert_kind(
    model: Any, calls: Iterable[Call], options: Options, budget: Budget, check: Callable[[Source], None] | None = None
) -> tuple[EngineModule, list[str]]:
    """The module, and a sentence for each way in which it falls short. `check` may refuse the model before that."""
    with (
        collecting_rarely(),
        removing_unreported_reproducers(),
        progress_display(options.progress) as display,
        described(model, None, calls, options, clock := Clock(display)) as source,
        reporting_failure(source, clock),
    ):
        if check is not None:
            check(source)
        target = Target(source.gpu, None if options.backend == "onnxruntime" else choose_variant(source.gpu))
        convert_part = functools.partial(convert_whole, target=target, budget=budget, clock=clock)
        try:
            module = _as_module(convert_part(source, options), source, options)
        except (ExportError, BuildError, VerificationError) as error:
            if options.fallback == "error" or source.model is None or budget.is_spent:
                raise
            module = convert_in_parts(source, target, options, error, convert_part, budget, clock)
        if options.refittable:
            _allow_refits(module, source, options)
        shortfalls = _shortfalls(module, target, options)
        if source.gpu is not None:
            with clock("measure"):
                shortfalls += filter(None, [measure(module, source, options)])
        if options.check_new_shapes:
            _check_new_shapes(module, source, options)
        _add_to_report(module, seconds=clock.seconds, attempts=clock.attempts)
    return module, shortfalls


def convert_whole(source: Source, options: Options, *, target: Target, budget: Budget, clock: Clock) -> Converted:
    """A model, or one of its submodules, as one verified engine."""
    stages, cache = Stages(source, target, options, budget, clock), EngineCache(source, target, options, clock)

    @reporting_a_full_disk()
    def attempt(strategy: Strategy) -> Converted:
        exported = stages.export(strategy.exporter)
        if cached := cache.recall(strategy.exporter, exported):
            return cached
        simplified = stages.simplify(exported, strategy.simplify)
        rewritten = stages.rewrite(simplified, strategy)
        reduced = stages.set_precision(rewritten, strategy)
        candidate = stages.set_profiles(rewritten, reduced, strategy)
        return stages.build_and_verify(candidate)

    first_choices = [Strategy(exporter, options.simplify) for exporter in source.exporters]
    found = search(attempt, first_choices, budget, clock, after_wrong_graphs=[KEEPING_NUMBERS])
    converted = found.result
    if not converted.report.from_cache:
        if options.tune and target.gpu is not None:
            converted = tuned(converted, found.strategy, attempt, stages)
        cache.store(found, converted)
    part = with_raw_plan(
        converted.part,
        target.gpu,
        options,
        converted.report.tolerance,
        lambda part: on_arrays(executor_for(part, target.gpu, False, options.plugin_paths)),
    )
    exporter = found.strategy.exporter
    return replace(converted, part=part, exported=f"{exporter}:{graph_digest(stages.export(exporter), source)}")


def _as_module(whole: Converted, source: Source, options: Options) -> EngineModule:
    report, fallback_model = whole.report, None
    branches = any(guard.kind != "bound" and guard.on_data for guard in whole.part.graph.engine_spec.checks)
    if options.fallback == "torch" and source.model is not None and (branches or _declines_a_size(whole, source)):
        fallback_model = private_copy(source.model, torch_device(source.gpu))
        report = replace(
            report,
            notes=[
                *report.notes,
                f"A call whose {'data' if branches else 'size'} takes another branch runs in PyTorch.",
            ],
        )
    program = Program([whole.part], report, options.cuda_graphs)
    module = EngineModule(program, [whole.executor], source.gpu, fallback_model)
    module._basis = Basis(exported=whole.exported)
    return module


def _check_new_shapes(module: EngineModule, source: Source, options: Options) -> None:
    original = None if source.model is None else private_copy(source.model, module.device)
    module._check_new_shapes(options, original, () if original is None else source.torch_reference.inputs_on_cpu)


def _declines_a_size(whole: Converted, source: Source) -> bool:
    """Whether the graph's conditions leave out a size inside its profiles that the model itself takes."""
    engine_spec = whole.part.graph.engine_spec
    for condition, profile in itertools.product(engine_spec.conditions, engine_spec.profiles):
        ranges = ((axis, range(low, high + 1)[:_SIZES_TRIED]) for axis, (low, _, high) in profile.items())
        points = ({**corner(profile, 1), axis: size} for axis, sizes in ranges for size in sizes)
        if left_out := next((sizes for sizes in points if not condition.holds(sizes)), None):
            return not isinstance(source.verifier.probe(engine_spec, [left_out], ""), str)
    return False


def _add_to_report(module: EngineModule, **entries: Any) -> None:
    module._program = replace(module._program, report=replace(module._program.report, **entries))


def _allow_refits(module: EngineModule, source: Source, options: Options) -> None:
    reference = source.torch_reference
    module._program = replace(module._program, layout=layout_of(reference.model))
    module._basis = replace(
        module._basis,
        samples=source.verifier.calls[:_SAMPLES_FOR_REFITS],
        verify=options.verify,
        tolerance=options.tolerance,
        on_cpu=reference.inputs_on_cpu,
        plugins=options.plugin_paths,
        constants=constants_of(source, options),
    )


def _shortfalls(module: EngineModule, target: Target, options: Options) -> list[str]:
    sentences, report = [], module.report
    if target.gpu is None and options.backend == "auto":
        sentences.append("No GPU was found, so calls run the graph on ONNX Runtime's CPU provider.")
        built = "The TensorRT engine was built, and save() stores it for a GPU."
        sentences.append(built if target.variant else f"To build the engine here all the same, run: {RTX.install_hint}")
    if target.gpu is None and options.tune:
        sentences.append("Nothing was tuned, as timing takes a GPU.")
    if report.reduced_share == 0:
        narrowest = (options.precision or "16 bits").partition("+")[0]
        sentences.append(f"No matmul or convolution could run in {narrowest}. Print the module's report to see why.")
    if left := report.left_in_torch:
        names = ", ".join(dict.fromkeys(repr(part["submodule"]) if part["submodule"] else "forward" for part in left))
        share = f"{report.engine_share:.0%} of the example's work runs in engines"
        cause = f"{left[0]['reason'].rstrip('.')}. The module's report has each cause and what to do"
        sentences.insert(0, f"Part of the model stays in PyTorch ({names}); {share}. First cause: {cause}.")
    return sentences + warnings_for(report)
