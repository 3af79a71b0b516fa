"""onnxsim, with its known faults prevented."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from .._core.child import ChildDiedError, run_in_child
from .._core.graph.graph import RANDOM_OPERATORS, Graph, all_nodes
from .._core.graph.normalize import forget_shapes
from ..errors import ExportError, brief


def simplified(graph: Graph, timeout: float | None = None) -> Graph:
    """Raises `ExportError` if onnxsim fails, crashes, or takes more than `timeout` seconds."""
    model = graph.edit()
    forget_shapes(model)  # onnxsim trusts stored shapes, and dynamo's freeze the length of an LSTM or GRU.
    proto = ir.to_proto(model)
    # onnxsim merges random draws that look alike. Each gets a seed of its own for as long as it takes.
    draws = [node for node in all_nodes(proto.graph) if node.op_type in RANDOM_OPERATORS]
    unseeded = [node for node in draws if not any(attribute.name == "seed" for attribute in node.attribute)]
    marks = [-0.5 - number for number in range(len(unseeded))]
    for node, mark in zip(unseeded, marks, strict=True):
        node.attribute.append(onnx.helper.make_attribute("seed", mark))

    result = _run_onnxsim(proto, timeout)

    for node in all_nodes(result.graph):
        for attribute in list(node.attribute):
            if node.op_type in RANDOM_OPERATORS and attribute.name == "seed" and attribute.f in marks:
                node.attribute.remove(attribute)
    if {value.name for value in result.graph.output} != {value.name for value in proto.graph.output}:
        raise ExportError("onnxsim changed the graph's outputs")
    model = ir.from_proto(result)
    model.graph.sort()  # onnxsim can return its nodes out of order.
    return graph.edited(model)


def _run_onnxsim(model: onnx.ModelProto, timeout: float | None) -> onnx.ModelProto:
    """Runs it in a child process, as its C++ writes to the terminal, ignores Ctrl-C, and can abort."""
    try:
        with tempfile.TemporaryDirectory(prefix="torch2engine-") as folder:
            path = Path(folder, "graph.onnx")
            path.write_bytes(model.SerializeToString())
            limit = math.inf if timeout is None else timeout
            problem = run_in_child("torch2engine._export.simplify_worker", {"graph": str(path)}, limit).get("problem")
            if problem is None:
                return onnx.load_from_string(path.read_bytes())
    except ChildDiedError as death:
        raise ExportError(f"onnxsim {death}") from death
    except Exception as error:
        raise ExportError(f"onnxsim failed ({brief(error)})") from error
    raise ExportError(f"onnxsim failed ({problem})")
