"""Taking the user's folder names out of a program, so that sharing its file does not share them."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import onnx

from ..calls.spec import EngineSpec
from ..graph.graph import all_graphs
from ..program import Part, Program
from ..report.report import Report

# The folders of an absolute path to a source or ONNX file. A folder's name may hold spaces, but not end in one.
_FOLDERS = re.compile(
    r"""(?<![^\s'"(\[=])(?:[A-Za-z]:)?[\\/]+(?:[^\\/\n]*[^\\/\s'"(\[=][\\/]+)*(?=[^\\/\n]+\.(?:pyw?|ipynb|onnx)\b)"""
)
_IN_PACKAGE = re.compile(r".*-packages[\\/](.*)")


def relative(text: str) -> str:
    """With the path of an installed package's file starting at the package, and any other cut to the file's name."""
    return _FOLDERS.sub(lambda folders: inner[1] if (inner := _IN_PACKAGE.match(folders[0])) else "", text)


def without_folder_names(program: Program) -> Program:
    """Changes only what is there for people to read: messages, the report, and the graphs' notes on their nodes."""
    report = Report.from_dict(_relative_throughout(program.report.to_dict()))
    host = program.host and replace(program.host, engine_spec=_spec(program.host.engine_spec))
    others, target = list(map(without_folder_names, program.others)), program.target
    target = target and {**target, "report": _relative_throughout(target["report"])}
    return replace(
        program, parts=list(map(_part, program.parts)), report=report, host=host, others=others, target=target
    )


def _relative_throughout(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _relative_throughout(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_relative_throughout, data))
    return relative(data) if isinstance(data, str) else data


def _spec(engine_spec: EngineSpec) -> EngineSpec:
    return replace(
        engine_spec,
        conditions=tuple(replace(each, origin=relative(each.origin)) for each in engine_spec.conditions),
        checks=tuple(replace(each, message=relative(each.message)) for each in engine_spec.checks),
    )


def _part(part: Part) -> Part:
    graph = part.graph
    derivation = graph.derivation and _model(graph.derivation)
    sites = tuple(site._replace(origin=relative(site.origin)) for site in graph.sites)
    changed = replace(graph, skeleton=_model(graph.skeleton), derivation=derivation, sites=sites)
    return replace(part, graph=replace(changed, engine_spec=_spec(graph.engine_spec)))


def _model(original: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    holders: list[Any] = [model]
    for graph in all_graphs(model.graph):
        holders += [graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for holder in holders:
        if holder.doc_string:
            holder.doc_string = relative(holder.doc_string)
        for entry in holder.metadata_props:
            entry.value = relative(entry.value)
    return model
