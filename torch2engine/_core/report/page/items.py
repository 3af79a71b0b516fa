"""The tree that the picture draws: submodules, with the graph's nodes for leaves."""

from __future__ import annotations

import linecache
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...storage.source_paths import relative

# What an item's colour stands for, if it is not the precision of a node in an engine.
PYTORCH, BLOCKER, UNCONVERTED = "pytorch", "blocker", "unconverted"
_MOST_CHILDREN = 100
_DEEPEST = 40
_SOURCE = re.compile(r"(.*\.py|<ipython.*>):(\d{1,9})")

Path = tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    """A blocker, or another reason for a part to stay in PyTorch. `code` is the source line at `location`."""

    title: str
    reason: str
    remedy: str = ""
    location: str = ""
    code: str = ""
    reproducer: str = ""


@dataclass(eq=False)
class Item:
    """`sizes` has its own amount of each measure, without its children's. `facts` are the lines that a click shows."""

    name: str
    kind: str = ""
    colour: str = ""
    is_node: bool = False
    sizes: dict[str, float] = field(default_factory=dict)
    facts: dict[str, list[str]] = field(default_factory=dict)
    location: str = ""
    code: str = ""
    problems: list[Problem] = field(default_factory=list)
    children: list[Item] = field(default_factory=list)
    _groups: dict[str, Item] = field(default_factory=dict)

    def at(self, path: Sequence[str]) -> Item:
        """The submodule at this path, which is added if it is new."""
        item = self
        for name in path[:_DEEPEST]:
            if name not in item._groups:
                item._groups[name] = item.add(Item(name))
            item = item._groups[name]
        return item

    def nearest(self, path: Sequence[str]) -> Item:
        """The submodule at this path, or the last one on the way that is in the picture."""
        return self._groups[path[0]].nearest(path[1:]) if path and path[0] in self._groups else self

    def add(self, child: Item) -> Item:
        self.children.append(child)
        return child

    def note(self, title: str, line: str) -> None:
        if line not in (lines := self.facts.setdefault(title, [])):
            lines.append(line)

    def walk(self) -> Iterator[Item]:
        yield self
        for child in self.children:
            yield from child.walk()

    def spread(self, measure: str, amount: float) -> None:
        """Divides an amount among the nodes inside, by their FLOPs."""
        divide([each for each in self.walk() if each.is_node] or [self], measure, amount)

    def to_json(self) -> dict[str, Any]:
        data = {
            "name": self.name,
            "kind": self.kind,
            "colour": self.colour,
            "isNode": self.is_node,
            "sizes": {name: size for name, size in self.sizes.items() if 0 < size < math.inf},
            "facts": list(self.facts.items()),
            "location": relative(self.location),
            "code": self.code,
            "problems": list(map(vars, self.problems)),
            "children": _in_ranges([child.to_json() for child in self.children]),
        }
        return {key: value for key, value in data.items() if value}


def divide(items: Sequence[Item], measure: str, amount: float) -> None:
    """By their FLOPs, or evenly if they have none."""
    total = sum(item.sizes.get("flops", 0) for item in items)
    for item in items:
        share = item.sizes.get("flops", 0) / total if total else 1 / len(items)
        item.sizes[measure] = item.sizes.get(measure, 0) + amount * share


def _in_ranges(children: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A long list is folded into numbered ranges, so that a graph with no submodules stays readable."""
    if len(children) <= _MOST_CHILDREN:
        return children
    step = _MOST_CHILDREN * math.ceil(len(children) / _MOST_CHILDREN**2)
    ranges = ((start, children[start : start + step]) for start in range(0, len(children), step))
    return [
        {"name": f"{n + 1} to {n + len(some)}", "isRange": True, "children": _in_ranges(some)} for n, some in ranges
    ]


def split(path: str) -> Path:
    return tuple(filter(None, path.split(".")))


def source_line(location: str) -> str:
    """Only for a location from this process's own export. One from a file could name any file on this machine."""
    match = _SOURCE.fullmatch(location)
    return linecache.getline(match[1], int(match[2])).strip()[:200] if match else ""
