"""Sizes and values that reach Python through text, dict keys and sets."""

import pytest
import torch
from torch import nn

import torch2engine as t2e

from ..helpers import QUICK, assert_same, net

SIZES = {"dynamic_axes": {"x": {0: "n"}}, "profiles": {"n": (2, 4, 16)}}


def by_key(self, x):
    return x * self.gains.get(x.shape[0], 1.0)


def by_a_table_in_the_line(self, x):
    return x * {(8, 4): 3.0}.get(tuple(x.shape), 1.0)


def by_bytes(self, x):
    return x * x.nbytes


def by_stride(self, x):
    return x * x.T.contiguous().stride(0)


def by_text(self, x):
    name = str(x.shape[0])
    return x * self.gains.get(name, 1.0)


def by_name(self, x, task):
    return self.heads[f"task{task.item()}"](x)


def in_a_set(self, x, mode):
    return -x if mode.item() in {1, 2} else 2 * x


def with_messages_and_a_cache(self, x):
    message = f"{x.shape[0]} rows of {x.shape} came"
    torch._assert(x.shape[1] == 4, message)
    if (key := (x.shape[0], x.shape[1])) not in self.cache:
        self.cache[key] = torch.arange(x.shape[0], device=x.device)[:, None]
    return x + self.cache[key]


@pytest.mark.parametrize("forward", [by_name, in_a_set])
def test_a_value_that_is_looked_up_gives_the_right_result(forward):
    model, x = net(forward, heads=nn.ModuleDict({f"task{n}": nn.Linear(4, 2) for n in range(2)})), torch.randn(2, 4)
    fast = t2e.convert(model, (x, torch.tensor(0)), **QUICK)
    assert "test_lookups.py" in fast.report.conditions[0]
    with torch.no_grad():
        for choice in torch.arange(2):
            assert_same(model(x, choice), fast(x, choice))


@pytest.mark.parametrize(
    ("forward", "exporter"),
    [
        *((each, "torchscript") for each in (by_key, by_a_table_in_the_line, by_bytes, by_stride, by_text)),
        (by_text, "dynamo"),
    ],
)
def test_a_size_that_is_looked_up_is_never_frozen(forward, exporter):
    model, x = net(forward, gains={8: 3.0, "8": 3.0}), torch.randn(8, 4)
    with pytest.raises(t2e.Error, match="test_lookups.py|n == 4"):
        t2e.convert(model, x[:4], exporter=exporter, fallback="error", **SIZES, **QUICK)(x)
    if exporter == "torchscript":
        assert_same(model(x), t2e.convert(model, x[:4], exporter=exporter, **SIZES, **QUICK)(x))


def test_the_stride_of_the_last_axis_freezes_nothing():
    model, x = net(lambda self, x: x * 2 if x.stride(-1) == 1 else x), torch.randn(2, 7, 4)
    samples = [torch.randn(2, 5, 4), torch.randn(3, 9, 4)]
    assert_same(model(x), t2e.convert(model, samples=samples, exporter="torchscript", fallback="error", **QUICK)(x))


def test_messages_and_caches_freeze_nothing():
    model, x = net(with_messages_and_a_cache, cache={}), torch.randn(9, 4)
    fast = t2e.convert(model, x[:4], fallback="error", exporter="torchscript", **SIZES, **QUICK)
    assert_same(model(x), fast(x))
