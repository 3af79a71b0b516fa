"""Finding the parts of a program that run on engines: its generating models, and the largest other methods."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._core.options import Options
from ..._core.progress import Display, log
from ..._core.retry import Budget
from ..._export.describe import Source
from ..._pipeline.calls import Made, convert_kinds
from ..._pipeline.failures import outline_of
from ..._pipeline.kinds import Stream
from ..._pipeline.parts.recording import Recorder, Recording
from ..._pipeline.parts.search import FAILURES, PartSearch, joined, reason_of
from ..._pipeline.parts.side_by_side import side_by_side
from ..._pipeline.parts.steady_state import steady_calls
from ..._runtime.pytorch.interception import Site
from ..._runtime.pytorch.memory import is_tensor
from ..._runtime.pytorch.model_state import owned_tensors, preserve_state, undecorated
from ..._runtime.pytorch.tracking.attributes import obstacle
from ..._runtime.pytorch.view import view_of
from ...errors import Error, ExportError
from ..dispatch.tracked_engine import Reading, TrackedEngine
from ..loops.building import converted_loop
from ..loops.part import Loop
from .part import Part
from .target import sites_of, why_not_an_engine


class ProgramSearch(PartSearch[Part]):
    def __init__(self, modules: Mapping[str, nn.Module], run: Callable[[], Any], options: Options, display: Display):
        super().__init__(modules, Budget(options.time_budget))
        self.failures: list[Error] = []
        self._decoders: set[nn.Module] = set()
        self._loops: list[Loop] = []
        self._run, self._display, self._sites = run, display, sites_of(modules)
        self._options = replace(options, fallback="error", verify=bool(options.verify), _may_write_inputs=True)

    def add_generation(self, max_tokens: int | None) -> None:
        """Converts the transformers models that `run` decodes with. The search then passes over those calls."""
        mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
        if not (models := {path: module for path, module in self.modules.items() if isinstance(module, mixin)}):
            return
        from ..generation.building import planned
        from ..generation.watcher import Watcher

        watchers = {path: Watcher(model) for path, model in models.items()}
        with self._display.showing(stage="Recording calls"), undecorated(), contextlib.ExitStack() as stack:
            for watcher in watchers.values():
                stack.enter_context(watcher.watching())
            self._run()
        for path, watcher in ((path, each) for path, each in watchers.items() if each.layout or each.refusal):
            if any(watcher.model in part.module.modules() for part in self.parts.values()):
                continue  # It is the decoder inside a model that generates.
            site = Site(path, "generate")
            self._opened.update(each for each in self._sites if each.path == path)
            try:
                if reason := obstacle(watcher.model):
                    raise ExportError(f"It cannot generate on engines, as {reason}.")
                plan = planned(site, watcher, max_tokens, self._options, self.budget)
                errors = [each for each in side_by_side(plan.jobs, [_size(watcher.model)] * len(plan.jobs)) if each]
            except ExportError as error:
                errors = [error]
            else:
                if plan.generation.roles["step"][1].tracked:
                    self.parts[site] = plan.generation
                    self._closed.update(
                        Site(joined(path, name), "forward") for name in [plan.generation.layout.encoder] if name
                    )
            # Its other parts would be many small engines, each called for every token.
            self._decoders.add(watcher.model)
            self._opened.discard(Site(path, "forward"))
            self.failures += errors
            self.left += [{"submodule": str(site), "reason": reason_of(error)} for error in errors]

    def hides(self, module: nn.Module, call: Call) -> bool:
        if any(loop.is_stepping for loop in self._loops):
            return True
        return module in self._decoders and any(
            hasattr(each, "get_seq_length") for each in (*call.args, *call.kwargs.values())
        )

    def record(self, recorder: Recorder) -> None:
        with self._display.showing(stage="Recording calls"), undecorated(), contextlib.ExitStack() as stack:
            for loop in self._loops:
                stack.enter_context(loop.watching())
            with recorder.watching(self._sites) as meter, meter:
                self._run()

    def declines(self, module: nn.Module, call: Call) -> str:
        has_tensors = structure.describe(vars(call), "", is_tensor).tensor_names
        reason = why_not_an_engine(module, call) if has_tensors else ""
        return reason and f"{reason.capitalize()}. Engines run in eval mode, under torch.no_grad()."

    def run_all(self, jobs: Mapping[Site, Callable[[], Part | Error]]) -> dict[Site, Part | Error]:
        sizes = [_size(self.modules[site.path]) for site in jobs]
        return dict(zip(jobs, side_by_side(list(jobs.values()), sizes), strict=True))

    def convert(self, site: Site, recording: Recording) -> Part:
        module = recording.module
        if recording.inner - set(module.modules()):
            raise ExportError("It calls modules that are not its submodules, so they are converted by themselves.")
        if reason := obstacle(module):
            raise ExportError(f"{reason[0].upper()}{reason[1:]}.")
        if recording.may_loop:
            with self._display.showing(part=str(site)), contextlib.suppress(*() if recording.loops else FAILURES):
                loop = converted_loop(site, recording, self._options, self.budget, _refuse_side_effects)
                self._loops.append(loop)
                self._opened.add(site)  # The search goes on among the calls before and after the loop.
                return loop
        if recording.counts_steps and site.method != "forward":
            raise ExportError("An argument says how often it repeats a step, so that step is converted by itself.")
        part = Part(site, module)
        dispatcher = part.dispatchers[0]
        view = view_of(module, dispatcher.function)
        try:
            with self._display.showing(part=str(site)):
                made = self._engines_for(view, recording)
        except Error as error:
            self.failures.append(error)
            raise
        for each in made:
            reading = Reading(module, dispatcher.function, each.calls(), skips_written=True)
            dispatcher.tracked.append(TrackedEngine(each.module, reading, (), None))
        return part

    def _engines_for(self, view: nn.Module, recording: Recording) -> list[Made]:
        """One for each kind of call, and before those one for the steady state of each stream that has one."""
        stream, options, budget = recording.stream, self._options, self.budget

        def steady_state(calls: list[Call]) -> list[Made]:
            try:
                return convert_kinds(view, Stream(view.forward, calls), replace(options, _is_steady_state=True), budget)
            except FAILURES as error:
                log.info("The steady state gets no engine of its own: %s", error)
                return []

        streams = [steady_calls(view, kind) for kind in stream.kinds if recording.data_sizes and options.cuda_graphs]
        for kind in stream.kinds:
            kind.lead_with_largest()
        jobs = [functools.partial(steady_state, calls) for calls in streams if calls]
        jobs.append(functools.partial(convert_kinds, view, stream, options, budget, _refuse_side_effects))
        with preserve_state(view, private_randomness=False) if len(jobs) > 1 else contextlib.nullcontext():
            return [made for each in side_by_side(jobs, [_size(view)] * len(jobs)) for made in each]

    def error(self) -> Error:
        if self.failures and self.parts:
            return self.failures[0]
        reasons = "".join(f"\n  - {each['submodule'] or 'forward'}: {each['reason']}" for each in self.left[:8])
        no_calls = (
            " `run` calls no module of the target. It is called several times, so it must not use up an iterator, "
            "and only the calls in its own thread are recorded."
        )
        error = ExportError(f"Nothing in the program converts, so it is unchanged.{reasons or no_calls}")
        error._snapshot = replace(outline_of(self.modules), left_in_torch=self.left)
        return error


def _size(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in owned_tensors(module).values() if not tensor.is_sparse)


def _refuse_side_effects(source: Source) -> None:
    if evolving := source.effects.evolving:
        raise ExportError(
            f"Each call sets {str(evolving[0])!r}, which other code may read. An engine would not set it."
        )
