import functools

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._core import retry
from torch2engine._core.graph.analysis import typed

from ...helpers import DEVICE, assert_same, module


def attention():
    return module(lambda self, q, k, v: nn.functional.scaled_dot_product_attention(q, k, v))


def call(keys):
    """The values' mean is far from zero, so their sum grows with each key."""
    return tuple((torch.randn(1, 2, rows, 32) / 4 + 1).to(DEVICE, torch.half) for rows in (64, keys, keys))


@pytest.mark.parametrize(("keys", "types"), [(1024, ["FLOAT"] * 2), (64, ["FLOAT16"] * 2)])
def test_only_attention_over_many_keys_gets_float32_sums(keys, types, monkeypatch):
    monkeypatch.setattr(
        "torch2engine._pipeline.convert.Strategy", functools.partial(retry.Strategy, float32_attention_sums=True)
    )
    fast = t2e.convert(attention(), args := call(keys), fallback="error")
    nodes = typed(fast._program.parts[0].graph).graph
    assert [node.inputs[0].dtype.name for node in nodes if node.op_type == "MatMul"] == types
    assert_same(attention()(*args), fast(*args), 2e-3)


def test_it_is_tried_once_before_all_layers_go_to_float32():
    in_use = retry.InUse(reduced=True, long_attention=True)
    failure = retry.AttemptFailed.of(retry.Failure.ROUNDING, t2e.VerificationError("It differs."), in_use)
    first = retry.next_strategy(retry.Strategy("torchscript"), failure, 1)
    assert (first.float32_attention_sums, first.reduce) == (True, retry.Reduce.DEFAULT)
    assert retry.next_strategy(first, failure, 2).reduce == retry.Reduce.NOTHING


@pytest.mark.gpu
def test_long_attention_stays_in_float16_and_is_right():
    fast = t2e.convert(attention(), args := call(8192), fallback="error")
    assert fast.report.precision == "float16"
    assert_same(attention()(*args), fast(*args), 1e-2)
