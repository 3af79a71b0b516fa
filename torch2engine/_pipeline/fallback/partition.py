"""Finding the largest submodules that convert."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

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
from ..._runtime.pytorch.memory import is_tensor
from ..._verify.reference import ReferenceFailedError
from ..._verify.torch_reference import TorchReference
from ..._verify.verifier import Findings, MismatchError
from ...errors import BuildError, Error, ExportError, InputError, VerificationError, brief
from ...runtime import EngineModule
from ..results import Converted, Target, with_findings
from .inner_axes import inner_axes
from .recording import Cost, Recording, record

_FAILURES = (ExportError, BuildError, VerificationError, InputError)
_WORTH_IT = 0.5  # Below this share, an engine for just the example's path through the model is tried instead.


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
    reference, engine_spec = source.torch_reference, _down_to_one(source)
    search = _Search(reference, _calls(source), options, convert_part, budget, clock)
    one_path = _samples_path(source, search, failure)
    if one_path is None:
        search.descend("", reference.model, failure)
        one_path = _one_path(source, search) if sum(search.shares) < _WORTH_IT else None
    if one_path is not None:
        search.parts, search.shares = [one_path], [1.0]
        search.left = [{"submodule": "", "reason": f"Calls that leave the example's path. {_reason(failure)}"}]
    if not search.parts:
        why = (
            budget if budget.is_spent else "No submodule converts by itself either, so nothing would run in an engine."
        )
        failure.args = (f"{failure}\n{why}",)
        raise failure

    try:
        return _assembled(source, target, engine_spec, search)
    except VerificationError as error:  # Rounding that each part passes may still change what the model selects.
        may_round = options.precision in TYPES or (options.precision is None and target.gpu is not None)
        if not may_round or one_path is not None or budget.is_spent:
            raise
        search.notes.append(f"All parts are in float32 without TF32. {brief(error.summary, 300)}")
    search.parts = [redo() for redo in search.in_float32]
    return _assembled(source, target, engine_spec, search)


def _assembled(source: Source, target: Target, engine_spec: EngineSpec, search: _Search) -> EngineModule:
    """The parts inside a copy of the model, verified as a whole."""
    reference, options = source.torch_reference, search.options
    twin = private_copy(reference.model, torch_device(target.gpu))
    host = Host(source.signature, engine_spec, reference.inputs_on_cpu, stored_state(twin))
    program = Program([each.part for each in search.parts], _merged(search, engine_spec), options.cuda_graphs, host)
    executors, findings = [each.executor for each in search.parts], None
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


def _reason(failure: Error) -> str:
    causes = [f"{b.operator}{f' at {b.location}' if b.location else ''}: {b.reason}" for b in failure.blockers]
    return brief("; ".join(dict.fromkeys(causes)) or failure.summary)


@dataclass
class _Search:
    reference: TorchReference
    calls: Sequence[Sequence[Array]]
    options: Options
    convert_part: Callable[[Source, Options], Converted]
    budget: Budget
    clock: Clock
    parts: list[Converted] = field(default_factory=list)
    left: list[dict[str, str]] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    in_float32: list[Callable[[], Converted]] = field(default_factory=list)  # Each converts its part again.
    seen: set[int] = field(default_factory=set)

    def descend(self, path: str, module: nn.Module, failure: Error | None, prefix: str | None = None) -> None:
        """Tries what is inside a module. The blockers of `failure`, named from `prefix` on, say what to skip."""
        if self.budget.is_spent:
            self.left.append({"submodule": path, "reason": _reason(failure) if failure else str(self.budget)})
            return
        prefix = path if prefix is None else prefix
        named = [_joined(prefix, blocker.submodule) for blocker in (failure.blockers if failure else ())]
        inside = {_joined(path, name): child for name, child in module.named_children() if id(child) not in self.seen}
        self.seen.update(map(id, inside.values()))
        failing = {child for child in inside if any(f"{name}.".startswith(child + ".") for name in named)}
        if failure and (path in named or not failing):
            self.left.append({"submodule": path, "reason": _reason(failure)})
        groups = dict(_groups(path, module, list(inside), failing))
        recordings, total = record(self.reference, [name for name in groups if name not in failing], self.calls)
        for name, members in groups.items():
            if name in failing:
                self.descend(name, inside[name], failure, prefix)
            elif not recordings[name].calls:  # A container, or a module that is not called as one.
                self.descend(name, inside[members[0]], None)
            elif (error := self.attempt(name, recordings[name], total)) and len(members) == 1:
                self.descend(name, inside[name], error)
            elif error:
                singles, _ = record(self.reference, members, self.calls)
                for member in members:
                    if error := self.attempt(member, singles[member], total):
                        self.descend(member, inside[member], error)

    def attempt(self, path: str, recording: Recording, total: Cost) -> Error | None:
        """Converts one submodule, or gives the error. One without heavy work is quicker in PyTorch, and is left."""
        module = submodule(self.reference.model, path)
        self.reference.own.restore()
        if not recording.calls or (
            total.flops and not recording.cost.flops and not any(True for _ in module.parameters())
        ):
            return None
        if self.budget.is_spent:
            self.left.append({"submodule": path, "reason": str(self.budget)})
            return None
        tolerant = replace(self.options, verify=bool(self.options.verify), dynamic_axes=None, profiles=None)
        failure = None
        for options in inner_axes(module, recording, tolerant):
            try:
                converted = self.convert(path, module, recording.calls, options)
            except _FAILURES as error:
                failure = error
            else:
                self.parts.append(converted)
                exact = replace(options, precision="fp32")
                self.in_float32.append(functools.partial(self.convert, path, module, recording.calls, exact))
                self.shares.append(recording.cost.share_of(total))
                return None
        return failure

    def convert(self, path: str, module: nn.Module, calls: Sequence[Call], options: Options) -> Converted:
        with self.clock.converting(path), described(module, None, calls, options, self.clock) as source:
            converted = self.convert_part(source, options)
        return replace(converted, part=replace(converted.part, path=path))


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")


def _groups(path: str, module: nn.Module, children: list[str], failing: set[str]) -> Iterator[tuple[str, list[str]]]:
    """The children one by one, or for a Sequential, in the runs between its failing layers."""
    if not (failing and type(module).forward is nn.Sequential.forward and len(children) == len(module._modules)):
        yield from ((child, [child]) for child in children)
        return
    for is_failing, run in itertools.groupby(children, failing.__contains__):
        members = list(run)
        if is_failing or len(members) == 1:
            yield from ((child, [child]) for child in members)
        else:
            yield run_path(path, children.index(members[0]), children.index(members[-1]) + 1), members


def _samples_path(source: Source, search: _Search, failure: Error) -> Converted | None:
    """The whole model, if samples of several sizes all take one path, as multiples of a stride do past padding code."""
    seen = [source.engine_spec.sizes_of(call) for call in source.verifier.calls]
    if not failure._right_on_the_samples or any(len({sizes[axis] for sizes in seen}) < 2 for axis in seen[0]):
        return None
    declining = replace(search.options, exporter=failure._right_on_the_samples, _may_decline=True)
    return _whole_again(source, source.verifier.calls, search, declining)


def _one_path(source: Source, search: _Search) -> Converted | None:
    """The whole model for the example alone: across the profile if its data picks the path, else at its shapes."""
    specs, options = source.engine_spec.inputs, search.options
    axes = {spec.name: {a: s for a, s in enumerate(spec.shape) if isinstance(s, str)} for spec in specs}
    choices = [replace(options, dynamic_axes=axes, profiles=list(_down_to_one(source).profiles))]
    choices += [replace(options, dynamic_axes=None, profiles=None)] * bool(source.engine_spec.profiles[0])
    return next(filter(None, (_whole_again(source, source.verifier.calls[:1], search, each) for each in choices)), None)


def _whole_again(source: Source, calls: Calls, search: _Search, options: Options) -> Converted | None:
    samples = [source.signature.call(search.reference.own.tensors(call)) for call in calls]
    try:
        return None if search.budget.is_spent else search.convert("", search.reference.model, samples, options)
    except _FAILURES:
        return None


def _merged(search: _Search, engine_spec: EngineSpec) -> Report:
    reports = [each.report for each in search.parts]
    names = ", ".join(each.part.path or "the example's path" for each in search.parts)
    reduced = [(report.reduced_share, share) for report, share in zip(reports, search.shares, strict=True)]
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
        engine_share=min(sum(search.shares), 1.0),
        reduced_share=sum((own or 0) * share for own, share in reduced) if search.options.precision in TYPES else None,
        kept_in_float32=[
            {**layer, "submodule": _joined(each.part.path.partition("[")[0], layer["submodule"])}
            for each in search.parts
            for layer in each.report.kept_in_float32
        ],
        from_cache=all(report.from_cache for report in reports),
        left_in_torch=search.left,
    )


def _verify(module: EngineModule, source: Source, program: Program, target: Target) -> Findings:
    def run(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        call = source.signature.call(tensors)
        try:
            result = module(*call.args, **call.kwargs)
        except (RuntimeError, TypeError, AttributeError) as error:
            raise BuildError(f"the model failed around its engines: {brief(error)}") from error
        return structure.flatten(source.signature.result, result, is_tensor)

    verifier = source.verifier
    loosest = max((part.graph for part in program.parts), key=lambda graph: verifier.tolerance_for(graph, False))
    try:
        return verifier.verify(
            on_arrays(run), replace(loosest, engine_spec=program.engine_spec), repeats_of(run, target.gpu)
        )
    except (MismatchError, ReferenceFailedError) as error:
        raise VerificationError(
            f"Each part converted, but together they differ from PyTorch. {error} "
            "If rounding explains it, pass a larger tolerance."
        ) from error
