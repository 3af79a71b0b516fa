"""ONNX Runtime's activations, and its convolutions and matmuls with another step fused in."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from .form import Expanding, Expansion, Results

_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_PLAIN = ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")
_WITH_PARAMETERS = {"LeakyRelu": 1, "Elu": 1, "ThresholdedRelu": 1, "HardSigmoid": 2}


def _gelu(ops: Expanding) -> Results:
    x = ops.plus(*ops.operands(2))
    return ops.Mul(ops.Mul(x, 0.5), ops.Add(ops.Erf(ops.Mul(x, math.sqrt(0.5))), 1))


def _fast_gelu(ops: Expanding) -> Results:
    x = ops.plus(*ops.operands(2))
    inner = ops.Mul(ops.Mul(x, math.sqrt(2 / math.pi)), ops.Add(ops.Mul(ops.Mul(x, x), 0.044715), 1))
    return ops.Mul(ops.Mul(x, 0.5), ops.Add(ops.Tanh(inner), 1))


def _quick_gelu(ops: Expanding) -> Results:
    (x,) = ops.operands(1)
    return ops.Mul(x, ops.Sigmoid(ops.Mul(x, ops.attribute("alpha", 1.702))))


def _activated(ops: Expanding, x: ir.Value, parameters: Sequence[float]) -> Results:
    name = ops.attribute("activation")
    if not name:
        return x
    if name == "Clip":
        return ops.Clip(x, *parameters)
    if name == "HardSwish":
        return ops.Mul(x, ops.HardSigmoid(x, alpha=1 / 6, beta=0.5))
    ops.require(name in _PLAIN or name in _WITH_PARAMETERS, f"the activation {name}")
    settings = zip(("alpha", "beta"), parameters[: _WITH_PARAMETERS.get(name, 0)], strict=False)
    return getattr(ops, name)(x, **dict(settings))


def _fused_conv(ops: Expanding) -> Results:
    *operands, residual = ops.operands(4)
    result = ops.plus(ops.Conv(*operands, **ops.attributes(*_CONV_ATTRIBUTES)), residual)
    return _activated(ops, result, ops.attribute("activation_params", ()))


def _fused_gemm(ops: Expanding) -> Results:
    result = ops.Gemm(*ops.operands(3), **ops.attributes("alpha", "beta", "transA", "transB"))
    return _activated(ops, result, list(ops.attributes("activation_alpha", "activation_beta").values()))


def _fused_matmul(ops: Expanding) -> Results:
    factors = []
    for side, value in zip("AB", ops.operands(2), strict=True):
        moves_batch, transposes = ops.attribute(f"transBatch{side}"), ops.attribute(f"trans{side}")
        if (moves_batch or transposes) and ops.rank(value) > 1:
            order = list(range(ops.rank(value)))
            order = [*order[1:-1], 0, order[-1]] if moves_batch else order
            value = ops.Transpose(value, perm=[*order[:-2], order[-1], order[-2]] if transposes else order)
        factors.append(value)
    return ops.Mul(ops.MatMul(*factors), ops.attribute("alpha", 1.0))


EXPANSIONS: dict[str, Expansion] = {
    "BiasGelu": _gelu,
    "FastGelu": _fast_gelu,
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": _gelu,
    "QuickGelu": _quick_gelu,
    "TransposeMatMul": _fused_matmul,
}
