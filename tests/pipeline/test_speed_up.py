"""Calls go to PyTorch where the engine is slower. The times are given, so that no test depends on the machine."""

import copy
import itertools

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._pipeline import convert, speed_up
from torch2engine._runtime.pytorch import timing
from torch2engine._runtime.stream_state import MAX_GRAPHS, capturing, is_worth_capturing

from ..helpers import BATCH, DEVICE, QUICK, assert_same, module, randomize

pytestmark = pytest.mark.filterwarnings("ignore::torch2engine.ConversionWarning")
SLOWER = (1.0, 5.0, *(5.0, 1.0) * 3)  # PyTorch and the engine, and then three rounds of the engine and PyTorch.


@pytest.fixture
def converted(monkeypatch):
    """Converts with these times. With no GPU, where nothing is timed, it measures all the same."""
    model = module(lambda self, x: self.body(x).relu(), body=nn.Conv1d(8, 8, 3)).to(DEVICE).requires_grad_(False)
    monkeypatch.delenv(timing.KEEP_VARIABLE)
    if DEVICE == "cpu":
        allow_refits = convert._allow_refits
        monkeypatch.setattr(convert, "_allow_refits", lambda *given: (allow_refits(*given), speed_up.measure(*given)))

    def make(times, is_busy=False, **options):
        supply = itertools.chain(times, itertools.repeat(1.0))
        monkeypatch.setattr(speed_up, "milliseconds", lambda *given: (timing.milliseconds(*given), next(supply))[1])
        monkeypatch.setattr(timing, "is_busy", lambda _: is_busy)
        return model, t2e.convert(model, example(), refittable=True, **BATCH, **QUICK, **options)

    return make


def example(batch=2):
    return torch.randn(batch, 8, 9, device=DEVICE)


def runs_in_pytorch(fast):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(type(layer))):
        fast(example())
    return nn.Conv1d in seen


def test_a_slower_engine_is_kept_and_saved_but_calls_run_in_pytorch(converted, tmp_path):
    model, fast = converted(SLOWER)
    assert runs_in_pytorch(fast) and runs_in_pytorch(copy.deepcopy(fast))
    assert (fast.report.engine_share, fast.report.speedup) == (0, 0.2)
    assert "Its engine is slower: 5 ms a call against 1" in str(fast.report)
    assert "but its calls run in PyTorch" in fast.report.to_html()
    assert any("body" in layer.submodules for layer in fast.profile(example()))
    with pytest.raises(t2e.InputError, match="batch"):
        fast(example(9))
    x = example(5)
    before = model(x)
    randomize(model)
    assert_same(before, fast(x))
    fast.refit(model)
    assert runs_in_pytorch(fast)
    assert_same(model(x), fast(x))
    fast.save(tmp_path / "m.t2e")
    loaded = t2e.load(tmp_path / "m.t2e", backend=QUICK["backend"])
    assert not runs_in_pytorch(loaded) and loaded.report.engine_share == 1
    assert_same(model(x), loaded(x))


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (SLOWER, {"fallback": "error"}),
        (SLOWER, {"is_busy": True}),
        (SLOWER[:-2], {}),
        ((1.0, 1.9, *SLOWER[2:]), {}),
        ((20.0, 21.9, *SLOWER[2:]), {}),
    ],
    ids=["no fallback", "a busy GPU", "not in every round", "under 1 ms", "under 10%"],
)
def test_calls_stay_on_the_engine(converted, times, options):
    _, fast = converted(times, **options)
    assert not runs_in_pytorch(fast) and fast.report.engine_share == 1


@pytest.mark.gpu
def test_the_warning_names_the_layers_and_says_where_calls_run(converted):
    with pytest.warns(t2e.ConversionWarning, match="slower than PyTorch.*calls run in PyTorch.*Conv.* in body"):
        converted(SLOWER)


def test_among_many_shapes_a_second_call_compiles_nothing():
    assert is_worth_capturing(2, MAX_GRAPHS, is_compiled=False) and is_worth_capturing(2, 300, is_compiled=True)
    assert not is_worth_capturing(2, 300, is_compiled=False) and is_worth_capturing(16, 300, is_compiled=False)
    with capturing(True):
        assert is_worth_capturing(2, 300, is_compiled=False)
    with capturing(False):
        assert not is_worth_capturing(99, 1, is_compiled=True)
