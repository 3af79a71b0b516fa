"""The picture of a conversion, of a program, of a failure and of an ONNX file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....errors import Blocker
from ...calls.spec import corner, show_sizes
from ...storage.source_paths import relative
from ..program_report import ProgramReport
from ..snapshot import FailureSnapshot, GraphSnapshot, ProgramSnapshot, Snapshot
from .items import BLOCKER, PYTORCH, UNCONVERTED, Item, Problem, source_line, split
from .nodes import GraphItems

_RUN = re.compile(r"(.*)\[(\d+):(\d+)\]")  # Consecutive layers of a Sequential.
# The title and the unit of each measure. A picture offers those that it has, and starts with the first.
_MEASURES = {
    "before": ("Time before", "share"),
    "after": ("Time after", "share"),
    "share": ("Share of the work", "share"),
    "time": ("Time in engines", "ms"),
    "flops": ("FLOPs", "count"),
    "parameters": ("Parameters", "count"),
    "nodes": ("Nodes", "count"),
    "modules": ("Submodules", "count"),
}
_ON_NOISE = "Each layer was timed on random inputs. A fused layer divides its time among its nodes by their FLOPs."
_BY_FLOPS = "Each part was timed as a whole. Inside a part, the time is divided by FLOPs."


@dataclass
class Picture:
    """`graphs` has the items of each snapshot's graphs, by the snapshot's id. `notes` explain the measures."""

    root: Item
    title: str = ""
    notes: dict[str, str] = field(default_factory=dict)
    graphs: dict[int, list[GraphItems]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        present = {name for item in self.root.walk() for name, size in item.sizes.items() if size > 0}
        measures = [
            {"key": key, "title": title, "unit": unit, "note": self.notes.get(key, "")}
            for key, (title, unit) in _MEASURES.items()
            if key in present or (key == "modules" and not present)
        ]
        return {"title": self.title, "measures": measures, "root": self.root.to_json()}


def conversion_picture(snapshot: Snapshot, title: str = "") -> Picture:
    picture = Picture(Item(snapshot.classes.get("", "model")), title)
    _add_conversion(picture, picture.root, snapshot)
    graphs, times = picture.graphs[id(snapshot)], snapshot.timer() if snapshot.timer else {}
    for graph, items in zip(snapshot.graphs, graphs, strict=True):
        items.add_times(times.get(graph.path, ()))
    sizes = show_sizes(corner(snapshot.interface.engine_spec.profiles[0], 1))
    at = f"The input has {sizes}. " * bool(sizes)
    picture.notes = {
        "time": at + _ON_NOISE,
        "flops": at + _flops_note(graphs) + " PyTorch's part is not counted." * (snapshot.shares is not None),
        "share": "Work is the FLOPs of the example's matmuls and convolutions, or its operators if it has none.",
    }
    return picture


def _flops_note(graphs: Sequence[GraphItems]) -> str:
    unknown = sum(each.estimated for each in graphs)
    return "Only matmuls and convolutions are counted." + (
        f" For {unknown} of them a size is known only when they run, so each weight counts once." * bool(unknown)
    )


def _add_conversion(picture: Picture, root: Item, snapshot: Snapshot) -> None:
    report, classes, shares = snapshot.report, snapshot.classes, snapshot.shares
    shows_code = not snapshot.is_loaded and report.exporter != "onnx"
    places = {graph.path: _place(graph.path) for graph in snapshot.graphs}
    if shares is not None and "" not in places:
        _add_host(root, classes, places)
    graphs = picture.graphs[id(snapshot)] = []
    for graph in snapshot.graphs:
        item = root.at(places[graph.path])
        graphs.append(GraphItems(graph, item, shows_code))
        item.colour = "other" if graph.skeleton.graph.node else "engine"
        item.sizes["nodes"] = item.sizes.get("nodes", 0) + (not graph.skeleton.graph.node)
        size = "none was built" if graph.plan_bytes is None else f"{graph.plan_bytes / 1e6:.3g} MB"
        item.note("Engine", f"{report.built_with}, {size}" if report.built_with else size)
        _name_classes(item, graph.path.partition("[")[0], classes)
    if shares is not None:
        _add_shares(root, shares, places, report.engine_share)
    for left in report.left_in_torch:
        _add_left(picture, root, left, shows_code)
    paths = {path: item for base, place in places.items() for path, item in _by_path(root.at(place), base).items()}
    for layer in report.kept_in_float32:
        if owner := paths.get(layer["submodule"]):
            owner.note("Kept in float32", f"{layer['operator']} ({layer['reason']})")


def _place(path: str) -> tuple[str, ...]:
    run = _RUN.fullmatch(path)
    return (*split(run[1]), f"[{run[2]}:{run[3]}]") if run else split(path)


def _add_host(root: Item, classes: Mapping[str, str], places: Mapping[str, tuple[str, ...]]) -> None:
    """The submodules around the engines, in the model's own order."""
    inside = dict(places)
    for path, run in ((path, run) for path in places if (run := _RUN.fullmatch(path))):
        layers = [each for each in classes if each and split(each)[:-1] == split(run[1])]
        inside.update(dict.fromkeys(layers[int(run[2]) : int(run[3])], places[path]))
    root.colour = PYTORCH
    for path, name in classes.items():
        steps = split(path)
        owners = (".".join(steps[:depth]) for depth in range(1, len(steps) + 1))
        if owner := next((each for each in owners if each in inside), None):
            root.at(inside[owner])
        elif path:
            item = root.at(steps)
            item.kind, item.colour = name, PYTORCH


def _by_path(item: Item, path: str) -> dict[str, Item]:
    path = path.partition("[")[0]
    inner = (_by_path(child, f"{path}.{child.name}".lstrip(".")) for child in item.children if not child.is_node)
    return {path: item, **{key: each for found in inner for key, each in found.items()}}


def _name_classes(item: Item, path: str, classes: Mapping[str, str]) -> None:
    for inner, each in _by_path(item, path).items():
        each.kind = each.kind or ("" if classes.get(inner) == each.name else classes.get(inner, ""))


def _add_shares(root: Item, shares: Mapping[str, float], places: Mapping[str, Sequence[str]], total: float) -> None:
    """What a module's submodules leave of its share is its own. An old file has only the engines' `total`."""
    if not shares:
        nodes = Item("", children=[root.at(place) for place in places.values()])
        nodes.spread("share", total)
        root.sizes["share"] = root.sizes.get("share", 0) + 1 - total
        return
    for path in places:
        root.at(places[path]).spread("share", shares.get(path, 0))
    stayed = {"": 1.0, **shares}
    for path in sorted(stayed.keys() - places.keys(), key=lambda path: -len(split(path))):
        item = root.at(split(path))
        own = stayed[path] - sum(each.sizes.get("share", 0) for each in item.walk())
        item.sizes["share"] = own if own > 1e-9 else 0


def _add_left(picture: Picture, root: Item, left: Mapping[str, str], shows_code: bool) -> None:
    problem = problem_of_left(left, shows_code)
    item = root.at(_place(left["submodule"]))
    item.colour = item.colour or PYTORCH
    if item.colour == PYTORCH and any(each.is_node for each in item.walk()):  # It calls engines.
        own, item.sizes = Item("(own code)", colour=PYTORCH, is_node=True, sizes=item.sizes), {}
        item = item.add(own)
    item.problems.append(problem)
    picture.problems.append(problem)


def problem_of_left(left: Mapping[str, str], shows_code: bool = False) -> Problem:
    location = left.get("location", "")
    reason = left["reason"].replace(f" at {location}:", ":") if location else left["reason"]
    code = source_line(location) if shows_code else ""
    return Problem(left["submodule"] or "forward", relative(reason), left.get("remedy", ""), relative(location), code)


def program_picture(report: ProgramReport, snapshot: ProgramSnapshot) -> Picture:
    picture = Picture(Item(snapshot.classes.get("", "program"), colour=PYTORCH))
    for part in report.parts:
        item, conversions = picture.root.at(split(part.name) or ["forward"]), snapshot.parts.get(part.name, ())
        item.colour = "other" if conversions else "engine"
        item.note("Calls", f"{part.calls} in one run")
        item.note("Time", f"{part.milliseconds_before:.3g} ms before, {part.milliseconds_after:.3g} ms after")
        inner = [
            item.at([f"Engine {n} of {len(conversions)}"] * (len(conversions) > 1))
            for n in range(1, len(conversions) + 1)
        ]
        owner = part.name if part.name in snapshot.classes else part.name.rpartition(".")[0]
        for each, conversion in zip(inner, conversions, strict=True):
            _add_conversion(picture, each, conversion)
            _name_classes(each, owner, snapshot.classes)
        item.spread("before", part.share_before)
        item.spread("after", part.share_after)
    is_live = not any(each.is_loaded for conversions in snapshot.parts.values() for each in conversions)
    for left in report.left_in_torch:
        _add_left(picture, picture.root, left, is_live)
    _name_classes(picture.root, "", snapshot.classes)
    rest = picture.root.add(Item("Everything else", "Python and PyTorch", PYTORCH))
    rest.sizes = {"before": 1 - report.engine_share, "after": 1 - sum(part.share_after for part in report.parts)}
    graphs = [each for some in picture.graphs.values() for each in some]
    picture.notes = {"before": _BY_FLOPS, "after": _BY_FLOPS, "flops": f"For one call of each. {_flops_note(graphs)}"}
    return picture


def graph_picture(graph: GraphSnapshot, name: str, colour: str = "") -> Picture:
    picture = Picture(Item(name))
    items = GraphItems(graph, picture.root, colour=colour)
    picture.graphs[id(graph)] = [items]
    picture.notes["flops"] = f"{_flops_note([items])} An axis without a profile is taken as 1."
    return picture


def failure_picture(snapshot: FailureSnapshot, blockers: Sequence[Blocker]) -> Picture:
    if snapshot.graph is not None:
        picture = graph_picture(snapshot.graph, "graph", UNCONVERTED)
    else:
        picture = Picture(Item(snapshot.classes.get("", "model"), colour=UNCONVERTED))
        picture.notes["parameters"] = "Nothing was converted, so there are no times and no FLOPs."
    for path, name in snapshot.classes.items():
        item = picture.root.at(split(path))
        item.kind, item.colour = name * bool(path), UNCONVERTED
        item.sizes = {"parameters": snapshot.parameters.get(path, 0), "modules": 1}
    for blocker in blockers:
        code = source_line(blocker.location) if snapshot.classes else ""
        title = blocker.operator + f" in {blocker.submodule}" * bool(blocker.submodule)
        problem = Problem(
            title, relative(blocker.reason), blocker.remedy, relative(blocker.location), code, blocker.reproducer
        )
        nodes = (items.named(blocker.node) for some in picture.graphs.values() for items in some if blocker.node)
        if (found := next(nodes, None)) is None:
            found = picture.root.at(split(blocker.submodule)).add(Item(blocker.operator, is_node=True))
        found.colour = BLOCKER
        found.problems.append(problem)
        picture.problems.append(problem)
    for left in snapshot.left_in_torch:
        _add_left(picture, picture.root, left, shows_code=True)
    return picture
