"""What a model reads beside its own attributes and its `state_dict`."""

import dataclasses
import functools
import os

import pytest
import torch
from torch import nn

import torch2engine as t2e

from ...helpers import QUICK, assert_same, net, randomize

TEMPERATURE = 1.0


class Settings:
    offset = 0.0


@dataclasses.dataclass(slots=True)
class Config:
    gain: float = 1.0


class Centre:
    def __init__(self):
        self.mean = 0.0

    def __call__(self, x):
        return cooled(x) - self.mean


def cooled(x):
    return x / TEMPERATURE + Settings.offset + float(os.environ["TEST_SHIFT"])


def everything():
    """A model, and the changes to each thing that it reads."""
    limit = 10.0

    def forward(self, x):
        y = self.layer(self.centre(x)) * self.config.gain - self.teachers[0](x) + self.table[self.order][: len(x)]
        return self.scale(y).clamp(max=limit)

    def lower_the_limit():
        nonlocal limit
        limit = 0.1

    teachers, scale = [nn.Linear(4, 4).requires_grad_(False).eval()], functools.partial(torch.mul, other=1.0)
    model = net(forward, layer=nn.Linear(4, 4), centre=Centre(), config=Config(), teachers=teachers, scale=scale)
    model.register_buffer("table", torch.randn(16, 4), persistent=False)
    model.register_buffer("order", torch.arange(16), persistent=False)
    return model, {
        "TEMPERATURE": lambda: globals().update(TEMPERATURE=0.25),
        "Settings.offset": lambda: setattr(Settings, "offset", 2.0),
        "TEST_SHIFT": lambda: os.environ.update(TEST_SHIFT="1.5"),
        "config": lambda: setattr(model.config, "gain", 0.5),
        "centre": lambda: setattr(model.centre, "mean", 3.0),
        "teachers": lambda: teachers[0].weight.data.neg_(),
        "scale": lambda: scale.keywords.update(other=2.0),
        "order": lambda: model.order.copy_(model.order.flip(0)),
        "limit": lower_the_limit,
    }


@pytest.fixture(autouse=True)
def put_back(monkeypatch):
    monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
    monkeypatch.setattr(Settings, "offset", 0.0)
    monkeypatch.setenv("TEST_SHIFT", "0")


def test_the_decorator_never_answers_with_a_stale_engine(monkeypatch):
    # A registered decomposition keeps the rebuilds in this process, which is much quicker.
    monkeypatch.setattr("torch2engine._api.training.background.has_registered_decompositions", lambda: True)
    (model, changes), x = everything(), torch.randn(2, 4)
    t2e.convert(model, **QUICK)
    for change in (lambda: None, lambda: model.table.neg_(), *changes.values()):
        change()
        for _ in range(2):  # PyTorch may answer the first call, and an engine answers the second.
            with torch.no_grad():
                actual = model(x)
            assert_same(model(x), actual)
            engine = t2e.engine_of(model)
        with torch.no_grad():
            assert_same(actual, engine(x))


@pytest.mark.parametrize("name", ["TEMPERATURE", "teachers", "order", "limit"])
def test_refit_takes_buffers_and_names_anything_else_that_has_changed(name):
    (model, changes), x = everything(), torch.randn(16, 4)
    shapes = {"dynamic_axes": {"x": {0: "n"}}, "profiles": {"n": (1, 4, 16)}}
    fast = t2e.convert(model, x[:4], refittable=True, fallback="error", **shapes, **QUICK)
    model.table[8:] *= 0.5
    fast.refit(randomize(model))
    with torch.no_grad():
        assert_same(expected := model(x), fast(x))
        changes[name]()
        with pytest.raises(t2e.VerificationError, match=f"differs from the one that was converted in '.*{name}"):
            fast.refit(model)
        assert_same(expected, fast(x))
