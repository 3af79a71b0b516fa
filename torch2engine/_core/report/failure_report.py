"""Why a conversion failed, and how far it came."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ...errors import Blocker, Error
from .report import as_rows, attempt_lines
from .shown import Shown


@dataclass(frozen=True)
class FailureReport(Shown):
    """Print it, `save` it as a page, or take `to_dict()`. `error` names the class of the error."""

    error: str
    summary: str
    message: str
    blockers: Sequence[Blocker] = ()
    seconds: Mapping[str, float] = field(default_factory=dict)
    attempts: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def of(cls, error: Error) -> FailureReport:
        name = next(each.__name__ for each in type(error).__mro__ if each.__module__ == Error.__module__)
        snapshot = error._snapshot
        progress = (snapshot.seconds, snapshot.attempts) if snapshot else ({}, ())
        return cls(name, error.summary, str(error), error.blockers, *progress)._with(snapshot)

    def to_dict(self) -> dict[str, Any]:
        """Plain lists, mappings and numbers, as JSON holds them."""
        return dict(json.loads(json.dumps(asdict(self))))

    def to_html(self) -> str:
        from .page.pages import failure_page

        return failure_page(self)

    def __str__(self) -> str:
        return as_rows(
            {"failed": f"{self.error}: {self.message}".splitlines(), "attempts": attempt_lines(self.attempts)}
        )
