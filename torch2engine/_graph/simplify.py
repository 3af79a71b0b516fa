"""onnxsim, in a child process, with its known faults prevented."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from .._child import ChildDiedError, Message, Send, run_in_child
from ..errors import ExportError, brief
from .graph import RANDOM_OPERATORS, Graph, all_nodes
from .normalize import forget_shapes

_TIME_LIMIT = 300.0


def simplified(graph: Graph) -> Graph:
    model = graph.edit()
    forget_shapes(model)  # onnxsim trusts stored shapes, and dynamo's freeze the length of an LSTM or GRU.
    proto = ir.to_proto(model)
    # onnxsim merges random draws that look alike. Each gets a seed of its own for as long as it takes.
    draws = [node for node in all_nodes(proto.graph) if node.op_type in RANDOM_OPERATORS]
    unseeded = [node for node in draws if not any(attribute.name == "seed" for attribute in node.attribute)]
    marks = [-0.5 - number for number in range(len(unseeded))]
    for node, mark in zip(unseeded, marks, strict=True):
        node.attribute.append(onnx.helper.make_attribute("seed", mark))

    with tempfile.TemporaryDirectory(prefix="torch2engine-") as folder:
        path = Path(folder, "graph.onnx")
        path.write_bytes(proto.SerializeToString())
        try:
            failure = run_in_child(__name__, {"path": str(path)}, _TIME_LIMIT).get("failure")
        except ChildDiedError as death:
            failure = str(death)
        if failure:
            raise ExportError(f"onnxsim {failure}")
        result = onnx.load_model_from_string(path.read_bytes())

    for node in all_nodes(result.graph):
        for attribute in list(node.attribute):
            if node.op_type in RANDOM_OPERATORS and attribute.name == "seed" and attribute.f in marks:
                node.attribute.remove(attribute)
    if {value.name for value in result.graph.output} != {value.name for value in proto.graph.output}:
        raise ExportError("onnxsim changed the graph's outputs")
    model = ir.from_proto(result)
    model.graph.sort()  # onnxsim can return its nodes out of order.
    return graph.edited(model)


def work(job: Message, send: Send) -> Message:
    """The child's side."""
    try:
        import onnxsim

        path = Path(job["path"])
        # Folding a large Expand or Tile would only trade a cheap layer for a large constant.
        result, _ = onnxsim.simplify(onnx.load_model_from_string(path.read_bytes()), tensor_size_threshold="1MB")
        path.write_bytes(result.SerializeToString())
    except Exception as error:
        return {"failure": f"failed ({brief(error)})"}
    return {}
