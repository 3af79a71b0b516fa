"""check_new_shapes and warm_up."""

import warnings

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._verify.new_shapes import ShapeChecks

from ..helpers import DEVICE, assert_same, module, randomize

OPTIONS = {
    "backend": "auto" if DEVICE == "cuda" else "onnxruntime",
    "simplify": False,
    "verify": False,  # So that no probe finds the fault first.
    "dynamic_axes": {"x": {0: "rows"}},
    "profiles": {"rows": (2, 4, 64)},
}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def wrong_at_13_rows():
    """Its exported graph has a fault at one size."""

    def forward(self, x):
        y = self.layer(x)
        return y + (torch.ones_like(x).sum(0) == 13).float() if torch.jit.is_tracing() else y

    return module(forward, layer=nn.Linear(4, 4))


@pytest.fixture
def compared(monkeypatch):
    """The number of rows of each call that is compared."""
    rows, compare = [], ShapeChecks._compare
    monkeypatch.setattr(
        ShapeChecks, "_compare", lambda self, given, *rest: rows.append(len(given[0])) or compare(self, given, *rest)
    )
    return rows


def test_a_shape_that_fails_runs_in_pytorch_and_each_is_compared_once(compared):
    model = wrong_at_13_rows()
    fast = t2e.convert(model, torch.randn(4, 4), check_new_shapes=True, **OPTIONS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (torch.randn(rows, 4) for rows in (5, 13, 5, 13, 6)):
            assert_same(model(x), fast(x))
    assert compared == [5, 13, 6]
    assert ["(13, 4), at which the engine differs from PyTorch" in str(each.message) for each in caught] == [True]


def test_without_fallback_it_raises_every_time_and_warm_up_finds_it():
    model, x = wrong_at_13_rows(), torch.randn(13, 4)
    fast = t2e.convert(model, x[:4], check_new_shapes=True, fallback="error", **OPTIONS)
    for attempt in (lambda: fast.warm_up([x[:2], x]), lambda: fast(x)):
        with pytest.raises(t2e.VerificationError, match="differs from PyTorch"):
            attempt()
    assert_same(model(x[:7]), fast(x[:7]))


def test_it_is_off_by_default_and_after_load_the_original_is_the_model_or_the_graph(tmp_path, compared):
    model, x = wrong_at_13_rows(), torch.randn(13, 4)
    fast = t2e.convert(model, x[:4], **OPTIONS)
    assert_same(model(x) + 1, fast(x))
    fast.warm_up([x[:2], {"x": x[:3]}, (x[:3],)])
    fast(x[:9])
    assert compared == [2, 3]
    fast.save(tmp_path / "model.t2e")
    loaded = t2e.load(tmp_path / "model.t2e", model=model, check_new_shapes=True, backend=OPTIONS["backend"])
    with pytest.warns(t2e.ConversionWarning, match="run in PyTorch"):
        assert_same(model(x), loaded(x))

    loaded = t2e.load(tmp_path / "model.t2e", check_new_shapes=True, backend=OPTIONS["backend"])
    assert_same(model(x[:5]), loaded(x[:5]))
    (executor,) = loaded._executors
    loaded._executors = [lambda tensors: [2 * output for output in executor(tensors)]]
    with pytest.raises(t2e.VerificationError, match="differs from its graph"):
        loaded(x[:6])


def test_after_a_refit_the_original_has_the_new_weights(compared):
    model, x = module(lambda self, x: self.layer(x), layer=nn.Linear(4, 4)), torch.randn(5, 4)
    fast = t2e.convert(model, x[:4], check_new_shapes=True, refittable=True, fallback="error", **OPTIONS)
    fast(x)
    fast.refit(randomize(model))
    assert_same(model(x), fast(x))
    assert compared == [5, 5]
