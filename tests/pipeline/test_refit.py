import copy

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._export import describe
from torch2engine._pipeline import stages

from ..helpers import DEVICE, assert_same, module, randomize, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore:.*was rebuilt")


class Mixed(nn.Module):
    """Weights that are folded, transposed, reordered, tied and rewritten, and many that start out equal."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.BatchNorm2d(16))
        self.up = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(16, 16, 4, 2, 1))
        self.recur, self.norm = nn.GRU(16, 16), nn.LayerNorm(16)
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.second.load_state_dict(self.first.state_dict())
        self.x = nn.Parameter(torch.ones(()))

    def forward(self, x):
        rows = self.recur(self.up(self.stem(x).flatten(2)).permute(2, 0, 1))[0]
        return self.second(self.first(self.norm(rows))) @ self.first.weight * self.x


@pytest.fixture
def no_more_builds(monkeypatch):
    def forbid():
        for owner, name in ((stages, "compile_graph"), (describe, "run_exporter")):
            monkeypatch.setattr(owner, name, lambda *_: pytest.fail("A refit exported or built."))

    return forbid


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_new_weights_reach_the_engine_and_its_file(precision, no_more_builds, tmp_path):
    model, x = Mixed().to(DEVICE).eval(), torch.randn(2, 3, 8, 8, device=DEVICE)
    fast = t2e.convert(model, x, precision=precision, refittable=True, fallback="error")
    no_more_builds()
    for _ in range(2):
        earlier = [fast(x) for _ in range(4)]
        fast.refit(randomize(model))
        for _ in range(4):
            assert_same(model(x), fast(x), 1e-2)
    assert not torch.allclose(earlier[0], fast(x), atol=1e-2)
    fast.save(tmp_path / "m.t2e")
    loaded = t2e.load(tmp_path / "m.t2e")
    assert_same(model(x), loaded(x), 1e-2)
    assert_same(model(x), t2e.load(tmp_path / "m.t2e", backend="onnxruntime")(x), 1e-2)
    loaded.refit(randomize(model))
    assert_same(model(x), loaded(x), 1e-2)


def test_refusals_leave_the_engine_as_it_was_and_a_copy_keeps_its_weights():
    model, x = randomize(small_cnn()), torch.randn(2, 3, 8, 8)
    fast, expected = t2e.convert(model, x, precision="fp16", refittable=True), model(x)
    wider, other, huge = (randomize(small_cnn()) for _ in range(3))
    wider[-1], other[2] = nn.Linear(8, 5), nn.Tanh()
    huge[0].weight.data *= 1e6
    for changed, error, message in (
        (wider, t2e.InputError, r"'8.bias' is float32\[5\]"),
        (other, t2e.VerificationError, "computes something else"),
        (huge, t2e.VerificationError, "left the ranges"),
    ):
        with pytest.raises(error, match=message):
            fast.refit(changed)
        assert_same(expected, fast(x), 1e-2)
    twin, first_plan = copy.deepcopy(fast), fast.engines[0].plan
    fast.refit(randomize(model))
    assert_same([model(x), expected], [fast(x), twin(x)], 1e-2)
    assert fast.engines[0].plan != first_plan == twin.engines[0].plan


def test_weight_scales_follow_the_weights():
    model, x = nn.Linear(32, 32), torch.randn(8, 32)
    fast = t2e.convert(model, x, precision="int8", refittable=True)
    model.weight.data *= 50
    fast.refit(model)
    assert_same(model(x), fast(x), 5e-2)


def test_parts_that_stayed_in_pytorch_are_refitted_too():
    def forward(self, x):
        return torch.special.zeta(self.layer(x).abs() + 2, 1.0) * self.gain

    model, x = module(forward, layer=nn.Linear(4, 4), gain=torch.ones(4)), torch.randn(2, 4)
    with pytest.warns(t2e.ConversionWarning, match="stays in PyTorch"):
        fast = t2e.convert(model, x, refittable=True, exporter="torchscript")
    fast.refit(randomize(model))
    assert_same(model(x), fast(x))
    assert {name for layer in fast.profile(x) for name in layer.submodules} == {"layer"}


def test_a_module_must_be_converted_for_it():
    model = nn.Linear(2, 2)
    with pytest.raises(t2e.InputError, match="refittable=True"):
        t2e.convert(model, torch.ones(1, 2)).refit(model)


def test_a_branch_on_the_weights_is_tested_again():
    model = module(lambda self, x: x * self.gain if self.gain.sum() > 0 else x, gain=torch.ones(2))
    fast = t2e.convert(model, torch.ones(2), refittable=True, verify=False)
    model.gain.neg_()
    with pytest.raises(t2e.InputError, match="another branch"):
        fast.refit(model)
