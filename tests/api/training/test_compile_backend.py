import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._api.training import background

from ...helpers import DEVICE, assert_same, module, randomize

pytestmark = pytest.mark.filterwarnings("error:A compiled graph", "error:.*runs in PyTorch")


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    made, real = [], background.convert_now
    monkeypatch.setattr(background, "convert_now", lambda *args: made.append(real(*args)) or made[-1])
    torch.compiler.reset()
    return made


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)).to(DEVICE).eval()


@torch.no_grad()
def test_options_dynamic_shapes_and_new_weights(modules):
    model = layers()
    compiled = torch.compile(model, backend="torch2engine", dynamic=True, options={"precision": "fp16"})
    for batch in (5, 3, 17):
        x = torch.randn(batch, 4, device=DEVICE)
        assert_same(randomize(model)(x), compiled(x), 1e-2)
    assert [each.report.precision for each in modules] == ["float16"]


@torch.no_grad()
def test_graph_breaks_and_sizes_that_cross_them(modules):
    def forward(self, x):
        y, count = self.first(x), x.shape[0] * 2
        torch._dynamo.graph_break()
        return self.second(y) + y.shape[0], count

    model = module(forward, first=layers(), second=layers())
    compiled = torch.compile(model, backend="torch2engine", options={"refittable": False})
    for batch in (2, 3, 5):
        x = torch.randn(batch, 4, device=DEVICE)
        assert_same(model(x), compiled(x))
    assert len(modules) >= 4


def test_what_needs_gradients_or_returns_views_stays_in_pytorch(modules):
    def through_a_view(x):
        y = x.view(-1)
        torch._dynamo.graph_break()
        return y.add_(1)

    model, x = layers(), torch.zeros(2, 4, device=DEVICE)
    with pytest.warns(t2e.ConversionWarning, match="needs gradients"):
        torch.compile(model, backend="torch2engine")(x).sum().backward()
    with pytest.warns(t2e.ConversionWarning, match="stays in PyTorch"):
        torch.compile(through_a_view, backend="torch2engine")(x)
    assert (model[0].weight.grad is not None, x.sum().item(), modules) == (True, 8, [])


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="does not take 'fp16'"):
        torch.compile(layers(), backend="torch2engine", options={"fp16": True})(torch.ones(2, 4, device=DEVICE))
