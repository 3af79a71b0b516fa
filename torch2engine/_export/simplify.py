"""onnxsim, with its known faults prevented."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import onnx
import onnx_ir as ir

from .._core.graph.graph import RANDOM_OPERATORS, Graph, all_nodes
from .._core.graph.normalize import forget_shapes
from ..errors import ExportError, brief

_FAULTY_PASSES = ["eliminate_if_with_const_cond"]  # It loses the constants inside the branch.


_one_at_a_time = threading.Lock()


@contextmanager
def _native_messages_dropped() -> Iterator[None]:
    """onnxsim's C++ writes a warning for each node behind a constant that is too large to fold."""
    with _one_at_a_time, open(os.devnull, "wb") as sink:
        kept = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)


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

    try:
        import onnxsim  # It takes a second to import.

        with redirect_stdout(io.StringIO()), _native_messages_dropped():
            # Folding a large Expand or Tile would only trade a cheap layer for a large constant.
            result, _ = onnxsim.simplify(proto, tensor_size_threshold="1MB", skipped_optimizers=_FAULTY_PASSES)
    except Exception as error:
        raise ExportError(f"onnxsim failed ({brief(error)})") from error

    for node in all_nodes(result.graph):
        for attribute in list(node.attribute):
            if node.op_type in RANDOM_OPERATORS and attribute.name == "seed" and attribute.f in marks:
                node.attribute.remove(attribute)
    if {value.name for value in result.graph.output} != {value.name for value in proto.graph.output}:
        raise ExportError("onnxsim changed the graph's outputs")
    model = ir.from_proto(result)
    model.graph.sort()  # onnxsim can return its nodes out of order.
    return graph.edited(model)
