"""Finding the largest parts of a program that convert.

Each round records the outermost calls that have not been tried, and converts them. The next looks inside the failures.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from torch import nn

from ..._core.calls.call import Call
from ..._core.retry import Budget
from ..._runtime.pytorch.interception import CALL, Site
from ...errors import Blocker, BuildError, Error, ExportError, InputError, VerificationError, brief
from .recording import Cost, Recorder, Recording

FAILURES = (ExportError, BuildError, VerificationError, InputError)
_Part = TypeVar("_Part")


def reason_of(failure: Error, blockers: Sequence[Blocker] = ()) -> str:
    """From these of its blockers, or else from all."""
    blockers = blockers or failure.blockers
    causes = [f"{b.operator}{f' at {b.location}' if b.location else ''}: {b.reason}" for b in blockers]
    return brief("; ".join(dict.fromkeys(causes)) or failure.summary)


def left_for(site: Site, failure: Error, blockers: Sequence[Blocker] = ()) -> dict[str, str]:
    """The report's entry for a site that stays in PyTorch. It has the first blocker's place, and every remedy."""
    entry = {"submodule": str(site), "reason": reason_of(failure, blockers)}
    if blockers := blockers or failure.blockers:
        entry.update(location=blockers[0].location, remedy=" ".join(dict.fromkeys(each.remedy for each in blockers)))
    return entry


def joined(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")


class PartSearch(abc.ABC, Generic[_Part]):
    """`shares` has each part's share of the work, and `left` what stays in PyTorch, with the reasons."""

    def __init__(self, modules: Mapping[str, nn.Module], budget: Budget) -> None:
        self.modules, self.budget = modules, budget
        self.parts: dict[Site, _Part] = {}
        self.shares: dict[Site, float] = {}
        self.left: list[dict[str, str]] = []
        self._opened: set[Site] = set()
        self._closed: set[Site] = set()

    @abc.abstractmethod
    def record(self, recorder: Recorder) -> None:
        """Runs the program, with the recorder watching its sites."""

    @abc.abstractmethod
    def convert(self, site: Site, recording: Recording) -> _Part:
        """Raises one of `FAILURES` if the calls do not convert."""

    def declines(self, module: nn.Module, call: Call) -> str:
        """Why no engine could take this call, if there is a reason."""
        return ""

    def hides(self, module: nn.Module, call: Call) -> bool:
        """Whether this call is dealt with already, and with it all those inside it."""
        return False

    def run_all(self, jobs: Mapping[Site, Callable[[], _Part | Error]]) -> dict[Site, _Part | Error]:
        return {site: job() for site, job in jobs.items()}

    def on_open(self, path: str, failing: list[str]) -> None:
        """Called for each module that stays in PyTorch, with those of its children that are known to fail."""

    def search(self) -> None:
        while True:
            recorder = Recorder(self._opened, self._closed, self.declines, self.hides)
            self.record(recorder)
            total = recorder.total or Cost()
            # A site that is also called inside another waits, as it may have to take those calls too.
            ready = {s: r for s, r in recorder.recordings.items() if s not in recorder.nested} or recorder.recordings
            if not ready:
                reasons = {reason: site for site, reason in reversed(recorder.declined.items())}
                self.left += [{"submodule": str(site), "reason": reason} for reason, site in reasons.items()]
                return
            jobs = {}
            for site, recording in ready.items():
                if self._is_worth_a_try(site, recording, total):
                    jobs[site] = self._job(site, recording)
            for site, outcome in self.run_all(jobs).items():
                if isinstance(outcome, Error):
                    self.open(site, outcome)
                else:
                    self._closed.add(site)
                    self.parts[site], self.shares[site] = outcome, ready[site].cost.share_of(total)

    def _is_worth_a_try(self, site: Site, recording: Recording, total: Cost) -> bool:
        """A part without heavy work is quicker in PyTorch."""
        has_weights = site.method in (CALL, "forward") and any(True for _ in recording.module.parameters())
        if total.flops and not recording.cost.flops and not has_weights:
            self._closed.add(site)
        elif self.budget.is_spent:
            self._closed.add(site)
            self.left.append({"submodule": str(site), "reason": str(self.budget)})
        elif not recording.stream.kinds:
            self._opened.add(site)
            reason = recording.refusal or "Its arguments hold no tensor."
            self.left.append({"submodule": str(site), "reason": brief(reason)})
        return site not in self._closed and site not in self._opened

    def _job(self, site: Site, recording: Recording) -> Callable[[], _Part | Error]:
        def job() -> _Part | Error:
            try:
                return ExportError(str(self.budget)) if self.budget.is_spent else self.convert(site, recording)
            except FAILURES as error:
                return error.with_traceback(None)

        return job

    def open(self, site: Site, failure: Error) -> None:
        """Leaves a site to PyTorch, and with it the submodules that the failure's blockers name."""
        if self.budget.is_spent:
            self._closed.add(site)
            self.left.append(left_for(site, failure))
            return
        base = site.path.partition("[")[0]
        named = [joined(base, blocker.submodule) for blocker in failure.blockers]

        def descend(site: Site) -> None:
            self._opened.add(site)
            path = site.path.partition("[")[0]
            children = [joined(path, name) for name, _ in self.modules[path].named_children()]
            failing = [c for c in children if c in self.modules and any(f"{n}.".startswith(f"{c}.") for n in named)]
            if path in named or not failing:
                own = [each for each, name in zip(failure.blockers, named, strict=True) if name == path]
                self.left.append(left_for(site, failure, own))
            if path == site.path:
                self.on_open(path, failing)
            for child in failing:
                descend(Site(child, CALL if site.method == CALL else "forward"))

        descend(site)
