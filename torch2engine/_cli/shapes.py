"""trtexec's way of writing shapes and profiles."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import InputError

Shapes = dict[str, tuple[int, ...]]

_SIZES = r"\d+(?:\s*[xX*\N{MULTIPLICATION SIGN}]\s*\d+)*"
_ENTRY = re.compile(rf"\s*(?P<name>'.+?'|\".+?\"|.+?)\s*:\s*(?P<sizes>{_SIZES}|scalar|)\s*(?:,\s*|$)")
BOUNDS = ("--minShapes", "--optShapes", "--maxShapes")


class InProfile(argparse.Action):
    """Keeps a flag's shapes under the number of the last --profile before it."""

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        namespace.bounds = {**namespace.bounds, (namespace.profile, flag): value}


def parse_shapes(flag: str, text: str | None) -> Shapes:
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


def shapes_of_inputs(flag: str, text: str | None, inputs: Callable[[], Sequence[str]]) -> Shapes:
    """A `*` in a name stands for any text, and that entry serves the matching inputs that have none of their own."""
    shapes = parse_shapes(flag, text)
    for pattern in [name for name in shapes if "*" in name and name not in inputs()]:
        matches = [name for name in inputs() if re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name)]
        if not matches:
            raise InputError(f"{flag} has {pattern!r}, which matches none of the inputs {list(inputs())}.")
        shapes = dict.fromkeys(matches, shapes.pop(pattern)) | shapes
    return shapes


def profiles_of(arguments: argparse.Namespace, inputs: Callable[[], Sequence[str]]) -> list[Mapping[str, Any]]:
    """At least one, which may be empty. --shapes stands for whichever of the three is left out."""
    numbers = sorted({arguments.profile, *(number for number, _ in arguments.bounds)})
    if numbers != [0] and sorted({number for number, _ in arguments.bounds}) != list(range(len(numbers))):
        raise InputError(f"--profile has {numbers}, but must count up from 0, with shapes after each.")
    plain, profiles = shapes_of_inputs("--shapes", arguments.shapes, inputs), []
    for number in numbers:
        low, opt, high = (shapes_of_inputs(flag, arguments.bounds.get((number, flag)), inputs) for flag in BOUNDS)
        middles = low | high | plain | opt
        profiles.append({name: (low.get(name, each), each, high.get(name, each)) for name, each in middles.items()})
    return list(profiles)
