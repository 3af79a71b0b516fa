"""Each kind of report, put into the one template."""

from __future__ import annotations

import base64
import functools
import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from .... import __version__
from ...graph.graph import Graph, all_nodes
from ...progress import STAGE_TITLES
from ...storage.source_paths import relative
from ..failure_report import FailureReport
from ..program_report import ProgramReport
from ..report import Report
from ..snapshot import FailureSnapshot, GraphSnapshot, ProgramSnapshot, Snapshot
from . import pictures, verdicts
from .pictures import Picture
from .tables import Section, details_of, tensors_of


def conversion_page(report: Report) -> str:
    snapshots: Sequence[Snapshot] = report._snapshots or ()
    titles = [f"Call {number} of {len(snapshots)}" * (len(snapshots) > 1) for number in range(1, len(snapshots) + 1)]
    drawn = [pictures.conversion_picture(each, title) for each, title in zip(snapshots, titles, strict=True)]
    problems = [each for picture in drawn for each in picture.problems]
    return _render(
        name=snapshots[0].classes.get("", "") if snapshots else "",
        verdict=verdicts.conversion_verdict(report, snapshots),
        pictures=drawn,
        problems=list(dict.fromkeys(problems or map(pictures.problem_of_left, report.left_in_torch))),
        sections=[_section(*each) for each in zip(titles, snapshots, drawn, strict=True)] or [Section("", report)],
        seconds=report.seconds,
        attempts=report.attempts,
        details=details_of(report),
    )


def program_page(report: ProgramReport) -> str:
    snapshot: ProgramSnapshot = report._snapshots or ProgramSnapshot({}, {})
    picture, sections = pictures.program_picture(report, snapshot), []
    seconds: dict[str, float] = {}
    attempts: list[Mapping[str, Any]] = []
    for part in report.parts:
        name, conversions = part.name or "forward", snapshot.parts.get(part.name, ())
        sections += [_section(name, each, picture) for each in conversions] or [Section(name, e) for e in part.engines]
        for each in part.engines:
            seconds.update({stage: seconds.get(stage, 0) + taken for stage, taken in each.seconds.items()})
            attempts += [{**attempt, "submodule": name} for attempt in each.attempts]
    return _render(
        name=snapshot.classes.get("", ""),
        verdict=verdicts.program_verdict(report),
        pictures=[picture],
        problems=picture.problems,
        program=report,
        sections=sections,
        seconds=seconds,
        attempts=attempts,
    )


def failure_page(report: FailureReport) -> str:
    snapshot: FailureSnapshot = report._snapshots or FailureSnapshot()
    picture = pictures.failure_picture(snapshot, report.blockers)
    return _render(
        name=snapshot.classes.get("", ""),
        verdict=verdicts.failure_verdict(report),
        pictures=[picture] * bool(picture.root.children),
        problems=picture.problems,
        message=report.message,
        sections=[Section("", None, [tensors_of("", snapshot.interface)])] if snapshot.interface else [],
        seconds=report.seconds,
        attempts=report.attempts,
    )


def graph_page(graph: Graph, name: str) -> str:
    """For an ONNX file that has not been converted."""
    snapshot = GraphSnapshot.of_graph(graph)
    picture = pictures.graph_picture(snapshot, name)
    nodes = sum(node.op_type != "Constant" for node in all_nodes(graph.skeleton.graph))
    return _render(
        name=name,
        verdict=verdicts.file_verdict(nodes, graph.opset, graph.weight_bytes),
        pictures=[picture],
        sections=[Section("", None, [tensors_of("", snapshot.interface, snapshot, picture.graphs[id(snapshot)][0])])],
    )


def _section(title: str, snapshot: Snapshot, picture: Picture) -> Section:
    """Where part of the model stays in PyTorch, its own arguments come first, and then those of each engine."""
    has_host = any(graph.path for graph in snapshot.graphs)
    tensors = [tensors_of("", snapshot.interface)] * has_host
    for graph, items in zip(snapshot.graphs, picture.graphs[id(snapshot)], strict=True):
        tensors.append(tensors_of(graph.path, graph.interface, graph, items))
    call = ", ".join(f"{name}={sketch}" for name, _, sketch in snapshot.interface.arguments)
    return Section(title and f"{title}: ({call})", snapshot.report, tensors)


def _render(pictures: Sequence[Picture], seconds: Mapping[str, float] | None = None, **content: Any) -> str:
    """A name that is not valid Unicode shows its escapes."""
    taken = seconds or {}
    stages = {STAGE_TITLES.get(name, name.title()): taken[name] for name in (*STAGE_TITLES, *taken) if name in taken}
    page = _template().render(pictures=[each.to_json() for each in pictures], seconds=stages, **content)
    return page.encode(errors="backslashreplace").decode()


@functools.cache
def _template() -> jinja2.Template:
    """The page's policy lets only its own script run, and lets nothing be fetched."""
    html, style, script = (
        (resources.files(__package__) / f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(relative=relative, scientific=verdicts.scientific, percent=verdicts.percent)
    checksum = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    constants = {"style": style, "script": script, "checksum": checksum, "version": __version__}
    return environment.from_string(html, {**constants, "details_of": details_of})
