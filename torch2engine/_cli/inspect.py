"""torch2engine inspect"""

from __future__ import annotations

import argparse
import functools
import zipfile
from collections import Counter
from collections.abc import Callable
from typing import Any

from .._core.gpu.devices import gpu_index
from .._core.graph.graph import Graph, all_nodes
from .._core.graph.onnx_files import read_onnx
from .._core.options import Options
from .._core.program import Program, site_name
from .._core.report.program_report import ProgramReport
from .._core.report.shown import save_page
from .._core.report.snapshot import ProgramSnapshot, Snapshot
from .._core.storage.archive import load_program
from .._core.storage.files import as_path, is_plan, opened
from .._runtime.plans import opened_plan, program_of_plan
from .main import Result


def run(arguments: argparse.Namespace) -> Result:
    path, report = arguments.file, ""
    page: Callable[[], str]
    with opened(path) as file:
        plan = file.read() if is_plan(file) else None
    if plan is not None:
        plugins = Options(plugins=arguments.plugins).plugin_paths
        data, page = _plan(path, plan, plugins), functools.partial(_plan_page, path, plan, plugins)
    elif str(path).lower().endswith(".t2e") or zipfile.is_zipfile(as_path(path)):
        program = load_program(path, {})
        whole = program.whole_report() if program.target is None else _program_report(program)
        page = whole.to_html
        engine_spec, report = program.engine_spec, f"\n\n{whole}"
        engines = [part.engine for each in program.kinds for part in each.parts if part.engine]
        data = {
            "kind": "t2e",
            "inputs": [_tensor(spec.name, spec.dtype, spec.shape) for spec in program.inputs],
            "outputs": [_tensor(spec.name, spec.dtype, None) for spec in engine_spec.outputs],
            "profiles": list(engine_spec.profiles),
            "engines": list(map(repr, engines)),
            "plugins": sorted({name for built in engines for name in built.info.plugins}),
            "report": whole.to_dict(),
        }
    else:
        graph = read_onnx(path, as_written=True)
        page = functools.partial(_graph_page, graph, as_path(path).name)
        data = {
            "kind": "onnx",
            "opset": graph.opset,
            "inputs": [
                _tensor(spec.name, spec.dtype, [size or "?" for size in spec.shape])
                for spec in graph.engine_spec.inputs
            ],
            "outputs": [_tensor(spec.name, spec.dtype, None) for spec in graph.engine_spec.outputs],
            "operators": dict(Counter(node.op_type for node in all_nodes(graph.skeleton.graph)).most_common()),
            "weight_bytes": graph.weight_bytes,
        }
    lines = [f"{key:<13}{_show(value)}" for key, value in data.items() if key != "report" and value != []]
    if arguments.html is not None:
        save_page(arguments.html, page)
        data, report = {**data, "written": [arguments.html]}, f"{report}\nWrote {arguments.html}"
    return Result(data, "\n".join(lines) + report)


def _program_report(program: Program) -> ProgramReport:
    assert program.target is not None
    parts: dict[str, list[Snapshot]] = {}
    for each in program.kinds:
        assert each.site is not None
        parts.setdefault(site_name(*each.site), []).append(Snapshot.of(each))
    classes = {path: layer.partition("(")[0] for path, layer in program.target["layers"].items()}
    return ProgramReport.from_dict(program.target["report"])._with(ProgramSnapshot(classes, parts))


def _plan_page(path: str, plan: bytes, plugins: tuple[str, ...]) -> str:
    return program_of_plan(path, plan, gpu_index(None), plugins).whole_report().to_html()


def _graph_page(graph: Graph, name: str) -> str:
    from .._core.report.page.pages import graph_page  # Only a page needs Jinja.

    return graph_page(graph, name)


def _tensor(name: str, dtype: str, shape: Any) -> dict[str, Any]:
    return {"name": name, "dtype": dtype, **({} if shape is None else {"shape": list(shape)})}


def _show(value: Any) -> str:
    if isinstance(value, list):
        return ("\n" + " " * 13).join(map(_show, value))
    if isinstance(value, dict) and "dtype" in value:
        return f"{value['name']}: {value['dtype']}{value.get('shape', '')}".replace("'", "")
    return ", ".join(f"{key} {item}" for key, item in value.items()) if isinstance(value, dict) else str(value)


def _plan(path: str, plan: bytes, plugins: tuple[str, ...]) -> dict[str, Any]:
    with opened_plan(path, plan, gpu_index(None), plugins) as (variant, engine):
        return _bindings(variant.load(), engine)


def _bindings(trt: Any, engine: Any) -> dict[str, Any]:
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
    tensors = {
        name: _tensor(name, engine.get_tensor_dtype(name).name.lower(), engine.get_tensor_shape(name)) for name in names
    }
    return {
        "kind": "plan",
        "inputs": [tensors[name] for name in inputs],
        "outputs": [tensors[name] for name in names if name not in inputs],
        "profiles": [
            {name: [list(shape) for shape in engine.get_tensor_profile_shape(name, index)] for name in inputs}
            for index in range(engine.num_optimization_profiles)
        ],
    }
