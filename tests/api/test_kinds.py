"""Methods, Python numbers, several kinds of call, related axes, and standing in for the model."""

import types

import pytest
import torch
from torch import nn

import torch2engine as t2e

from ..helpers import DEVICE, QUICK, assert_same, module, net, randomize

WHOLE = {**QUICK, "fallback": "error"}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


class Codec(nn.Module):
    sample_rate = 16000

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.names = {0: "speech", 1: "music"}
        self.config = types.SimpleNamespace(hop=160, _folder="/home/someone")
        self.eval().to(DEVICE)

    @property
    def width(self):
        return self.layer.in_features

    def forward(self, x):
        return self.layer(x)

    def decode(self, x, gain=1.0, steps=1, mode="plain", extra=None):
        for _ in range(steps):
            x = self(x) * gain
        x = x.relu() if mode == "relu" else x
        return x if extra is None else x + extra[0]


def test_a_method_that_calls_its_module_with_hooks_then_refit_and_load(tmp_path):
    codec, x = Codec(), randn(2, 4)
    codec.register_forward_hook(lambda _module, _args, result: -result)
    decode = t2e.convert(codec.decode, x, refittable=True, **WHOLE)
    assert_same(codec.decode(x), decode(x))
    decode.refit(randomize(codec))
    decode.save(tmp_path / "decode.t2e")
    assert_same([codec.decode(x)] * 2, [decode(x), t2e.load(tmp_path / "decode.t2e", model=codec)(x)])


def test_a_method_needs_an_example():
    with pytest.raises(t2e.InputError, match="method 'decode', pass an example"):
        t2e.convert(Codec().decode)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_number_that_varies_is_an_input(exporter):
    codec, x = Codec(), randn(2, 4)
    decode = t2e.convert(codec.decode, samples=[x, (x, 2)], exporter=exporter, **WHOLE)
    assert [str(spec) for spec in decode.inputs] == ["x: float32[2, 4]", "gain: float32[]"]
    assert_same([codec.decode(x, 1.3), codec.decode(x)], [decode(x, gain=1.3), decode(x)])
    with pytest.raises(t2e.InputError, match="'steps' is 2"):
        decode(x, 1.0, 2)


def test_a_number_that_steers_python_gives_an_engine_for_each_value():
    codec, x = Codec(), randn(2, 4)
    calls = [(x, gain, steps) for gain in (0.5, 2.0) for steps in (1, 3)]
    decode = t2e.convert(codec.decode, samples=calls, exporter="torchscript", **WHOLE)
    assert_same([codec.decode(x, 1.3, n) for n in (1, 3)], [decode(x, 1.3, n) for n in (1, 3)])
    with pytest.raises(t2e.InputError, match=r"(?s)none of the kinds.*gain=number, steps=1.*steps=3"):
        decode(x, 1.0, 2)


def test_kinds_share_one_module_and_one_file(tmp_path):
    codec, x = Codec(), randn(2, 4)
    calls = [t2e.Call(x), t2e.Call(x, mode="relu"), t2e.Call(x, extra=[x])]
    shapes = {"dynamic_axes": {"x": {0: "n"}, "extra.0": {0: "n"}}, "profiles": {"n": (1, 2, 8)}}
    decode = t2e.convert(codec.decode, samples=calls, **shapes, **WHOLE)
    decode.warm_up(calls)
    decode.save(tmp_path / "decode.t2e")
    loaded, plain, x = t2e.load(tmp_path / "decode.t2e"), t2e.load_numpy(tmp_path / "decode.t2e"), randn(7, 4)
    for keywords in ({}, {"mode": "relu"}, {"extra": [x]}):
        assert_same([codec.decode(x, **keywords)] * 2, [decode(x, **keywords), loaded(x, **keywords)])
    assert_same(codec.decode(x, mode="relu"), plain(x.cpu().numpy(), mode="relu"))
    assert "Kind 2 of 3: (x=tensor, mode='relu')" in str(loaded.report)
    with pytest.raises(t2e.InputError, match="names 'y'"):
        t2e.convert(codec.decode, samples=calls[:2], dynamic_axes={"y": [0]}, **WHOLE)


def test_too_many_kinds_are_refused_before_any_work():
    calls = [t2e.Call(randn(2, 4), mode=str(number)) for number in range(17)]
    with pytest.raises(t2e.InputError, match="more than 16 kinds"):
        t2e.convert(Codec().decode, samples=calls)


def attend():
    return module(lambda self, new, past, mask: (torch.cat([past, new]) * mask[:, None]).sum(0))


def step(new, past):
    return randn(new, 4), randn(past, 4), randn(new + past)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_an_axis_named_by_a_formula(exporter):
    shapes = {"dynamic_axes": {"past": {0: "past"}, "mask": {0: "past + 1"}}, "profiles": {"past": (1, 9, 40)}}
    fast, call = t2e.convert(attend(), step(1, 9), exporter=exporter, **shapes, **WHOLE), step(1, 17)
    assert_same(attend()(*call), fast(*call))
    with pytest.raises(t2e.InputError, match=r"axis 0 of 'mask' is 20, but must be past \+ 1, which is 18"):
        fast(*call[:2], randn(20))


def thrice_as_long():
    return [(randn(n), randn(3 * n)) for n in (2, 20)]


@pytest.mark.parametrize(
    ("model", "calls", "formula"),
    [
        (attend(), lambda: [step(2, 9), step(5, 30), step(3, 4)], "batch + past_0"),
        (net(lambda self, a, b: a.repeat_interleave(3) + b), thrice_as_long, "3*batch"),
        (net(lambda self, a, b: a.sum() + b), thrice_as_long, "b_0"),
    ],
)
def test_related_axes_are_found_only_where_the_model_needs_them(model, calls, formula):
    fast = t2e.convert(model, samples=calls(), **WHOLE)
    assert fast.inputs[-1].shape == (formula,)
    assert not fast.report.unchecked


def test_the_result_stands_in_for_the_model(tmp_path):
    fast = t2e.convert(Codec(), randn(2, 4), **WHOLE)
    fast.save(tmp_path / "codec.t2e")
    for each in (fast, t2e.load(tmp_path / "codec.t2e")):
        assert (each.sample_rate, each.width, each.config.hop, each.dtype) == (16000, 4, 160, torch.float32)
        assert each.names == {0: "speech", 1: "music"}
        for name in ("decode", "layer"):
            with pytest.raises(AttributeError, match="accelerate"):
                getattr(each, name)
    assert each.config._folder is None
    assert b"someone" not in (tmp_path / "codec.t2e").read_bytes()
