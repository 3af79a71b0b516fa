"""From an exported program to ONNX, by the steps of torch's ONNX exporter.

`torch.onnx.export` would drop the assumptions that its own steps add. It would also build its table of operators anew
at each call, and run the whole graph once more, with new symbols that nothing is known of. The steps are private, and
this is the only file that uses them.
"""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir
import onnxscript.version_converter
import torch
from torch.export import ExportedProgram

from ...errors import Blocker, ExportError
from ..job import NO_OPERATOR_REMEDY
from .operators import TRANSLATIONS
from .origins import origin_of

try:
    from torch.onnx._internal.exporter._core import _exported_program_to_onnx_program
    from torch.onnx._internal.exporter._dispatching import dispatch
    from torch.onnx._internal.exporter._fx_passes import decompose_with_registry, remove_assertion_nodes
    from torch.onnx._internal.exporter._registration import ONNXRegistry
    from torch.onnx._internal.fx.passes import type_promotion
except ImportError as error:
    raise ExportError(
        f"The dynamo exporter does not work with torch {torch.__version__} yet ({error}). Pass "
        "exporter='torchscript', or install an earlier torch."
    ) from error


@functools.cache
def _registry(opset: int) -> Any:
    registry = ONNXRegistry.from_torchlib(opset)
    for operator, translation in TRANSLATIONS.items():
        registry.register_op(operator, translation)
    return registry


class _TypePromotion(type_promotion._TypePromotionInterpreter):
    """Takes each node's result from its notes, instead of computing it again."""

    def run_node(self, n: torch.fx.Node) -> Any:
        if rule := type_promotion.get_type_promotion_rule(n, self.type_promotion_table):
            before = n.meta["val"]
            with self._set_current_node(n):
                self._maybe_promote_node(n, rule)
            return n.meta.get("val", before)
        return n.meta.get("val") if n.op == "call_function" else torch.fx.Interpreter.run_node(self, n)


def decomposed(program: ExportedProgram, opset: int) -> ExportedProgram:
    """The program without writes in place, in operators that ONNX has, and with each cast written out."""
    program = decompose_with_registry(program, _registry(opset))
    for module in program.graph_module.modules():
        promotion = type_promotion.InsertTypePromotion(module)
        promotion.interpreter = _TypePromotion(module, promotion.interpreter.type_promotion_table)
        promotion.run()
    remove_assertion_nodes(program.graph_module)
    for module in program.graph_module.modules():
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_constrain_range.default):
            module.graph.erase_node(node)
    return program


def translated(program: ExportedProgram, opset: int) -> ir.Model:
    if blockers := _missing_operators(program, opset):
        raise ExportError("The dynamo exporter cannot express these operators:", blockers)
    model = _exported_program_to_onnx_program(program, registry=_registry(opset)).model
    ir.passes.common.NameFixPass()(model)
    onnxscript.version_converter.convert_version(model, opset, fallback=True)
    return model


def _missing_operators(program: ExportedProgram, opset: int) -> list[Blocker]:
    """All of them. The exporter would stop at the first."""
    blockers = []
    for node in (node for module in program.graph_module.modules() for node in module.graph.nodes):
        is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace != "onnx"
        if is_aten and dispatch(node, _registry(opset))[0] is None:
            origin, reason = origin_of(node), "the exporter has no ONNX form for it"
            blockers.append(Blocker(node.target.name(), reason, NO_OPERATOR_REMEDY, origin.submodule, origin.location))
    return list(dict.fromkeys(blockers))
