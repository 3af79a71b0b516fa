import functools

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._core import retry
from torch2engine._core.graph.analysis import typed
from torch2engine._verify.findings import MismatchError
from torch2engine._verify.findings import TestInput as Input

from ...helpers import DEVICE, assert_same, module


def test_matmuls_and_deep_convolutions_get_casts_and_keep_their_float16_weights(monkeypatch):
    monkeypatch.setattr(
        "torch2engine._pipeline.convert.Strategy", functools.partial(retry.Strategy, float32_accumulation=True)
    )

    def forward(self, x):
        rows = self.linear(self.deep(self.shallow(x)).flatten(2))
        return nn.functional.scaled_dot_product_attention(rows, rows, rows)

    layers = {"shallow": nn.Conv1d(4, 512, 3), "deep": nn.Conv1d(512, 8, 3), "linear": nn.Linear(12, 16)}
    model, x = module(forward, **layers), torch.randn(2, 4, 16)
    fast = t2e.convert(model, x, precision="fp16", fallback="error")
    graph = fast._program.parts[0].graph
    types = [node.inputs[0].dtype.name for node in typed(graph).graph if node.op_type in ("Conv", "MatMul")]
    assert types == ["FLOAT16", *["FLOAT"] * 4]
    assert {weight.dtype for weight in graph.weights.values()} == {"float16"}
    assert fast.report.reduced_share == 1
    assert_same(model(x), fast(x), 2e-3)


@pytest.mark.parametrize("kind", [retry.Failure.ROUNDING, retry.Failure.COMPUTE_ROUNDING])
@pytest.mark.parametrize("passes_simulation", [False, True])
def test_it_is_tried_first_and_once_unless_exact_sums_fail_too(kind, passes_simulation):
    failure = retry.AttemptFailed.of(
        kind, t2e.VerificationError("It differs."), retry.InUse(reduced=True, float16=True)
    )
    failure.mismatch = MismatchError(Input("the example", [], [], True), "It differs.", [1e-2])
    failure.mismatch.passes_simulation = passes_simulation
    first = retry.next_strategy(retry.Strategy("torchscript"), failure, 1)
    assert (first.float32_accumulation, first.reduce == retry.Reduce.DEFAULT) == (passes_simulation,) * 2
    if passes_simulation:
        second = retry.next_strategy(first, failure, 2)
        assert (second.reduce, second.float32_accumulation, len(second.notes)) == (retry.Reduce.NOTHING, False, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["matmul", "convolution"])
def test_a_deep_layer_stays_in_float16_at_a_tolerance_that_float16_sums_miss(kind):
    model = (nn.Linear(16384, 256) if kind == "matmul" else nn.Conv2d(2048, 64, 3)).to(DEVICE)
    x = torch.randn((256, 16384) if kind == "matmul" else (1, 2048, 34, 34), device=DEVICE)
    fast = t2e.convert(model, x, precision="fp16", tolerance=1.5e-3, fallback="error")
    assert fast.report.reduced_share == 1
    assert_same(model(x), fast(x), 1.5e-3)
