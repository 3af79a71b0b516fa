"""trtexec's way of writing shapes."""

from __future__ import annotations

import argparse
import re
from typing import Any

from .._core.arrays import Shape
from ..errors import InputError

_SIZES = r"\d+(?:\s*[xX*\N{MULTIPLICATION SIGN}]\s*\d+)*"
_ENTRY = re.compile(rf"\s*(?P<name>'.+?'|\".+?\"|.+?)\s*:\s*(?P<sizes>{_SIZES}|scalar)\s*(?:,\s*|$)")


def parse_shapes(flag: str, text: str | None) -> dict[str, Shape]:
    """Names may hold colons and slashes, in quotes or not: `input:0:1x3` is the tensor `input:0`."""
    shapes, position = {}, 0
    while text and position < len(text):
        entry = _ENTRY.match(text, position)
        if entry is None:
            raise InputError(
                f"{flag} has {text[position:]!r}, but takes entries like name:1x3x224x224, joined by commas."
            )
        shapes[entry["name"].strip("'\"")] = tuple(int(size) for size in re.findall(r"\d+", entry["sizes"]))
        position = entry.end()
    return shapes


def build_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that `build` and `check` share. --shapes stands for whichever of the three is left out."""
    flags = ("shapes", "minShapes", "optShapes", "maxShapes")
    plain, low, opt, high = (parse_shapes(f"--{flag}", getattr(arguments, flag)) for flag in flags)
    profile = {}
    for name in {**plain, **low, **opt, **high}:
        middle = opt.get(name, plain.get(name, high.get(name, low.get(name))))
        profile[name] = (low.get(name, middle), middle, high.get(name, middle))
    return {
        "profiles": profile or None,
        "workspace": arguments.workspace and max(1, round(arguments.workspace * 2**20)),
        "timeout": arguments.timeout,
        "max_loop_steps": arguments.max_loop_steps,
        "max_items": arguments.max_items,
        "plugins": arguments.plugins,
    }
