"""A model that does not convert as a whole: its largest submodules on engines, inside a copy of it."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from ..._build.precision.mixed import TYPES
from ..._core.arrays import Array, Calls
from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._core.calls.spec import EngineSpec, corner
from ..._core.options import Options
from ..._core.program import Host, Program
from ..._core.progress import Clock
from ..._core.report.report import Report
from ..._core.retry import Budget
from ..._export.describe import Source, described
from ..._runtime.pytorch.executors import on_arrays, repeats_of, torch_device
from ..._runtime.pytorch.hybrid import private_copy, run_path, stored_state, submodule
from ..._runtime.pytorch.interception import Site
from ..._runtime.pytorch.memory import is_tensor
from ..._verify.reference import ReferenceFailedError
from ..._verify.verifier import Findings, MismatchError
from ...errors import BuildError, Error, VerificationError, brief
from ...runtime import EngineModule
from ..results import Converted, Target, with_findings
from .inner_axes import inner_axes
from .recording import Recorder, Recording
from .search import FAILURES, PartSearch, joined, left_for, reason_of

# Parts take calls on any path through the model. Where they have less than such a share of the work, one engine is
# tried instead: for the path that samples of several sizes agree on, or else for just the example's.
_NEARLY_ALL = 0.9
_WORTH_IT = 0.5


def convert_in_parts(
    source: Source,
    target: Target,
    options: Options,
    failure: Error,
    convert_part: Callable[[Source, Options], Converted],
    budget: Budget,
    clock: Clock,
) -> EngineModule:
    """`failure` is why the whole does not convert. It is raised again if no part does."""
    engine_spec = _down_to_one(source)
    search = _Search(source, options, convert_part, budget, clock)
    search.open(Site(""), failure)
    search.search()
    share = sum(search.shares.values())
    one_path = _samples_path(source, search, failure) if share < _NEARLY_ALL else None
    if one_path is None and share < _WORTH_IT:
        one_path = _one_path(source, search)
    if one_path is None and not search.parts:
        why = (
            budget if budget.is_spent else "No submodule converts by itself either, so nothing would run in an engine."
        )
        failure.args = (f"{failure}\n{why}",)
        raise failure

    if one_path is None:
        try:
            return _verified_together(source, target, engine_spec, search)
        except (BuildError, VerificationError):
            if share < _NEARLY_ALL or (one_path := _samples_path(source, search, failure)) is None:
                raise
    search.parts, search.shares, search.opened_shares, search.notes = {Site(""): one_path}, {Site(""): 1.0}, {}, []
    reason = f"Calls that take another branch than the example. {reason_of(failure)}"
    search.left = [{**left_for(Site(""), failure), "reason": reason}]
    return _assembled(source, target, engine_spec, search)


def _verified_together(source: Source, target: Target, engine_spec: EngineSpec, search: _Search) -> EngineModule:
    """The parts together, in float32 if they must be: rounding that each passes may change what the model selects."""
    try:
        return _assembled(source, target, engine_spec, search)
    except VerificationError as error:
        precision = search.options.precision
        if not (precision in TYPES or (precision is None and target.gpu is not None)) or search.budget.is_spent:
            raise
        search.notes.append(f"All parts are in float32 without TF32. {brief(error.summary, 300)}")
    search.parts = {site: redo() for site, redo in search.in_float32.items()}
    return _assembled(source, target, engine_spec, search)


def _assembled(source: Source, target: Target, engine_spec: EngineSpec, search: _Search) -> EngineModule:
    """The parts inside a copy of the model, verified as a whole."""
    reference, options = source.torch_reference, search.options
    twin = private_copy(reference.model, torch_device(target.gpu))
    shares = {site.path: share for site, share in (search.opened_shares | search.shares).items()}
    host = Host(source.signature, engine_spec, reference.inputs_on_cpu, stored_state(twin), shares)
    program = Program(
        [each.part for each in search.parts.values()], _merged(search, engine_spec), options.cuda_graphs, host
    )
    executors, findings = [each.executor for each in search.parts.values()], None
    if options.verify:
        with search.clock("verify"):
            findings = _verify(EngineModule(program, executors, target.gpu, twin), source, program, target)
    report = with_findings(program.report, findings, source.verifier, target)
    return EngineModule(replace(program, report=report), executors, target.gpu, twin)


def _down_to_one(source: Source) -> EngineSpec:
    engine_spec = source.engine_spec
    for axis in source.open_minimum:
        if not isinstance(
            source.verifier.probe(engine_spec, [{**corner(engine_spec.profiles[0], 0), axis: 1}], ""), str
        ):
            lowered = tuple({**each, axis: (min(1, each[axis][0]), *each[axis][1:])} for each in engine_spec.profiles)
            engine_spec = replace(engine_spec, profiles=lowered)
    return engine_spec


def _calls(source: Source) -> list[Sequence[Array]]:
    """The samples and the profiles' corners, which together show the range of each inner size.

    Size 1 is not among them. Models often branch there, and each part finds out for itself whether it can take it.
    """
    engine_spec = source.engine_spec
    corners = [corner(profile, which) for profile in engine_spec.profiles for which in (0, 2) if profile]
    test_inputs = [source.verifier.probe(engine_spec, [sizes], "") for sizes in corners]
    return [
        *source.verifier.calls,
        *(test_input.arrays for test_input in test_inputs if not isinstance(test_input, str)),
    ]


class _Search(PartSearch[Converted]):
    """Each part has one kind of call, the first that was seen. Calls of other kinds run in PyTorch."""

    def __init__(
        self,
        source: Source,
        options: Options,
        convert_part: Callable[[Source, Options], Converted],
        budget: Budget,
        clock: Clock,
    ) -> None:
        self.reference, self.options, self.clock = source.torch_reference, options, clock
        super().__init__(dict(self.reference.model.named_modules()), budget)
        self.notes: list[str] = []
        self.in_float32: dict[Site, Callable[[], Converted]] = {}  # Each converts its part again.
        self._calls, self._convert_part = _calls(source), convert_part
        self.opened_shares: dict[Site, float] = {}  # Of the example's work, for the modules that stay in PyTorch.
        self._runs: list[str] = []

    def record(self, recorder: Recorder) -> None:
        model, runner = self.reference.model, self.reference.own
        for arrays in self._calls:
            runs = [path for path in self._runs if Site(path) not in self._opened]
            try:
                sites = {Site(path): submodule(model, path) for path in (*self.modules, *runs)}
                opened = {site: sites[site] for site in sites if site.path and site in self._opened}
                with recorder.watching(sites) as meter, meter.counting(opened) as costs:
                    runner.call(arrays, meter)
                if recorder.total is meter.total:
                    self.opened_shares = {site: cost.share_of(meter.total) for site, cost in costs.items()}
            except ReferenceFailedError:
                continue
            finally:
                runner.restore()

    def on_open(self, path: str, failing: list[str]) -> None:
        """In a Sequential, the layers between two that fail make one part."""
        module = self.modules[path]
        children = [joined(path, name) for name, _ in module.named_children()]
        if failing and type(module).forward is nn.Sequential.forward and len(children) == len(module._modules):
            for is_failing, run in itertools.groupby(range(len(children)), lambda index: children[index] in failing):
                if not is_failing and len(members := list(run)) > 1:
                    self._runs.append(run_path(path, members[0], members[-1] + 1))

    def convert(self, site: Site, recording: Recording) -> Converted:
        kind, module = recording.stream.kinds[0], recording.module
        calls = list(kind.calls(kind.groups(())[0]))
        tolerant = replace(self.options, verify=bool(self.options.verify), dynamic_axes=None, profiles=None)
        *wider, plain = inner_axes(module, calls, recording, tolerant)
        for options in (*wider, plain):
            try:
                converted = self.convert_calls(site.path, module, calls, options)
                break
            except FAILURES:
                if options is plain:
                    raise
        exact = replace(options, precision="fp32")
        self.in_float32[site] = functools.partial(self.convert_calls, site.path, module, calls, exact)
        return converted

    def convert_calls(self, path: str, module: nn.Module, calls: Sequence[Call], options: Options) -> Converted:
        with self.clock.converting(path), described(module, None, calls, options, self.clock) as source:
            converted = self._convert_part(source, options)
        return replace(converted, part=replace(converted.part, path=path))


def _samples_path(source: Source, search: _Search, failure: Error) -> Converted | None:
    """The whole model, if samples of several sizes all take one path, as multiples of a stride do past padding code."""
    seen = [source.engine_spec.sizes_of(call) for call in source.verifier.calls]
    if not failure._right_on_the_samples or any(len({sizes[axis] for sizes in seen}) < 2 for axis in seen[0]):
        return None
    ways = {name: way for name, way in source.exporters.items() if name.startswith(failure._right_on_the_samples)}
    declining = replace(source, exporters=ways, verifier=replace(source.verifier, may_decline=True))
    try:
        return search._convert_part(declining, replace(search.options, _may_decline=True))
    except FAILURES:
        return None


def _one_path(source: Source, search: _Search) -> Converted | None:
    """The whole model for the example alone: across the profile if its data picks the path, else at its shapes."""
    axes, options = source.engine_spec.dynamic_axes, search.options
    choices = [replace(options, dynamic_axes=axes, profiles=list(_down_to_one(source).profiles))]
    choices += [replace(options, dynamic_axes=None, profiles=None)] * bool(source.engine_spec.profiles[0])
    return next(filter(None, (_whole_again(source, source.verifier.calls[:1], search, each) for each in choices)), None)


def _whole_again(source: Source, calls: Calls, search: _Search, options: Options) -> Converted | None:
    samples = [source.signature.call(search.reference.own.tensors(call)) for call in calls]
    try:
        return None if search.budget.is_spent else search.convert_calls("", search.reference.model, samples, options)
    except FAILURES:
        return None


def _merged(search: _Search, engine_spec: EngineSpec) -> Report:
    reports = [each.report for each in search.parts.values()]
    names = ", ".join(each.part.path or "the example's path" for each in search.parts.values())
    reduced = [(report.reduced_share, share) for report, share in zip(reports, search.shares.values(), strict=True)]
    return Report(
        exporter=" and ".join(dict.fromkeys(report.exporter for report in reports)),
        opset=max(report.opset for report in reports),
        simplified=all(report.simplified for report in reports),
        precision=reports[0].precision,
        inputs=[str(spec) for spec in engine_spec.inputs],
        profiles=engine_spec.profiles,
        built_with=reports[0].built_with,
        rewrites=dict(sum((Counter(report.rewrites) for report in reports), Counter[str]())),
        notes=[
            f"In engines: {names}. A call that one of them does not cover runs that part in PyTorch.",
            *search.notes,
        ],
        engine_share=min(sum(search.shares.values()), 1.0),
        reduced_share=sum((own or 0) * share for own, share in reduced) if search.options.precision in TYPES else None,
        kept_in_float32=[
            {**layer, "submodule": joined(each.part.path.partition("[")[0], layer["submodule"])}
            for each in search.parts.values()
            for layer in each.report.kept_in_float32
        ],
        from_cache=all(report.from_cache for report in reports),
        left_in_torch=search.left,
    )


def _verify(module: EngineModule, source: Source, program: Program, target: Target) -> Findings:
    def run(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        try:
            result = module._run(tensors)
        except (RuntimeError, TypeError, AttributeError) as error:
            raise BuildError(
                f"The model's PyTorch code failed on the results of its converted submodules: {brief(error)}"
            ) from error
        return structure.flatten(source.signature.result, result, is_tensor)

    verifier = source.verifier
    loosest = max((part.graph for part in program.parts), key=lambda graph: verifier.tolerance_for(graph, False))
    try:
        return verifier.verify(
            on_arrays(run), replace(loosest, engine_spec=program.engine_spec), repeats_of(run, target.gpu)
        )
    except (MismatchError, ReferenceFailedError) as error:
        raise VerificationError(
            f"Each part converted, but together they differ from PyTorch. {error} If the error is small "
            "enough to be rounding, pass a larger tolerance=."
        ) from error
