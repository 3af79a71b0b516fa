"""The time that a program takes, in all and inside each of its parts."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._runtime.pytorch.interception import Site, intercept
from ..._runtime.pytorch.timing import now, seconds

_ROUNDS = 3
_ENOUGH_SECONDS = 1.0


@dataclass(frozen=True)
class Times:
    """`parts` is from a run that waits for the GPU around each part, and so takes `watched` seconds in all."""

    seconds: float
    watched: float
    parts: Mapping[Site, float]
    calls: Mapping[Site, int]


def timed(run: Callable[[], Any], sites: Mapping[Site, nn.Module]) -> Times:
    """The best of a few runs, for the whole and for each part."""
    rounds: list[tuple[float, float, dict[Site, float], Counter[Site]]] = []
    while len(rounds) < (_ROUNDS if torch.cuda.is_initialized() else 1) and sum(r[0] for r in rounds) < _ENOUGH_SECONDS:
        rounds.append((seconds(run), *_watched(run, sites)))
    parts = {site: min(each[2][site] for each in rounds) for site in sites}
    return Times(min(each[0] for each in rounds), min(each[1] for each in rounds), parts, rounds[-1][3])


def _watched(run: Callable[[], Any], sites: Mapping[Site, nn.Module]) -> tuple[float, dict[Site, float], Counter[Site]]:
    spent, calls, inside = dict.fromkeys(sites, 0.0), Counter[Site](), list[Site]()

    def handler(site: Site, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if inside and (inside[-1].method != "generate" or site in inside):  # Its encoder may be a part of its own.
            return own_call(*args, **kwargs)
        inside.append(site)
        start = now()
        try:
            return own_call(*args, **kwargs)
        finally:
            spent[inside.pop()] += (taken := now() - start)
            if inside:
                spent[inside[-1]] -= taken
            calls[site] += 1

    with contextlib.ExitStack() as stack:
        for site, module in sites.items():
            stack.callback(intercept(module, site.method, functools.partial(handler, site)))
        return seconds(run), spent, calls
