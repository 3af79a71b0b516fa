"""The module keeps the model's signature and outputs, and refuses calls that it cannot answer."""

import collections
import copy
import dataclasses
import pickle

import pytest
import torch
import transformers
from torch import nn

import torch2engine as t2e

from ..helpers import BATCH, DEVICE, assert_same, linear, module

Point = collections.namedtuple("Point", ["x", "y"])


@dataclasses.dataclass(frozen=True)
class Result:
    total: torch.Tensor
    parts: dict
    label: str = "ok"


def rich(self, x, extras, scale=2.0, *rest, mode="add", bias=None, **more):
    total = x * scale + extras["shift"][0] - extras["shift"][1] + sum(rest) + more["last"]
    return Result(total, {"point": Point(x.sin(), None), "list": [x.cos(), 3]})


@pytest.fixture(scope="module")
def fast():
    torch.manual_seed(1)
    model = linear()
    converted = t2e.convert(model, torch.randn(2, 4), **BATCH)
    return model, converted


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_nested_arguments_and_outputs(exporter):
    def call(batch):
        x, a, b, c, d = torch.randn(5, batch, 3)
        return t2e.Call(x, {"shift": [a, b]}, 3.0, c, last=d)

    model = module(rich)
    converted = t2e.convert(model, call(2), samples=[call(4)], exporter=exporter)
    assert [line.split(":")[0] for line in converted.report.inputs] == [
        "x",
        "extras.shift.0",
        "extras.shift.1",
        "rest.0",
        "last",
    ]
    other = call(3)
    want, got = model(*other.args, **other.kwargs), converted(*other.args, mode="add", **other.kwargs)
    assert (type(got), got.label, type(got.parts["point"]), got.parts["point"].y, got.parts["list"][1]) == (
        Result,
        "ok",
        Point,
        None,
        3,
    )
    assert_same([want.total, want.parts["point"].x], [got.total, got.parts["point"].x])
    for changed, message in [
        ({"mode": "sub"}, "'mode' is 'sub'.*'add'"),
        ({"bias": other.args[0]}, "'bias' is a tensor.*None"),
    ]:
        with pytest.raises(t2e.InputError, match=message):
            converted(*other.args, **other.kwargs, **changed)
    with pytest.raises(t2e.InputError, match=r"'scale' is 4.0.*3.0"):
        converted(*other.args[:2], 4.0, other.args[3], **other.kwargs)
    with pytest.raises(t2e.InputError, match="'extras.shift' is a list of 1"):
        converted(other.args[0], {"shift": other.args[1]["shift"][:1]}, *other.args[2:], **other.kwargs)


def test_hugging_face_output_with_a_cache():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    axes = {"input_ids": {0: "batch", 1: "tokens"}}
    example = transformers.BatchEncoding({"input_ids": torch.randint(50, (1, 6))})
    converted = t2e.convert(model, example, dynamic_axes=axes, profiles={"batch": (1, 1, 4), "tokens": (1, 8, 16)})
    for shape in [(3, 11), (1, 1)]:
        ids = torch.randint(50, shape)
        want, got = model(ids), converted(ids)
        assert (type(got), type(got.past_key_values)) == (type(want), type(want.past_key_values))
        assert_same(
            [want.logits, want.past_key_values.layers[0].keys], [got.logits, got.past_key_values.layers[0].keys]
        )


def test_a_mapping_that_the_model_reads_in_order_must_keep_it():
    a, b = torch.randn(2, 3)
    by_order = t2e.convert(module(lambda self, parts: torch.cat(list(parts.values()))), ({"a": a, "b": b},))
    with pytest.raises(t2e.InputError, match="order"):
        by_order({"b": b, "a": a})
    by_key = t2e.convert(module(lambda self, parts: parts["a"] - parts["b"]), ({"a": a, "b": b},))
    assert_same(a - b, by_key({"b": b, "a": a}))


def test_unused_returned_and_repeated_tensors():
    model = module(
        lambda self, a, unused, b: (b - a, a, (same := a.relu()), same, self.constant), constant=torch.ones(2)
    )
    args = tuple(torch.randn(3, 2, 4))
    assert_same(model(*args), t2e.convert(model, args)(b=args[2], unused=args[1], a=args[0]))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (torch.zeros(4), r"'x' has shape \(4,\), of rank 1.*rank 2"),
        (torch.zeros(2, 4).double(), "'x' has dtype float64.*float32"),
        (torch.zeros(2, 5), r"'x' has shape \(2, 5\).*fixed at 4"),
        (torch.zeros(9, 4), r"'x' has shape \(9, 4\), so batch=9.*1 to 8"),
        ([1, 2], "'x' is a list of 2.*a tensor"),
        (torch.zeros(2, 4, requires_grad=True), "'x' requires gradients"),
    ],
)
def test_bad_input_is_named_and_the_module_still_works(fast, argument, message):
    model, converted = fast
    with pytest.raises(t2e.InputError, match=message):
        converted(argument)
    x = torch.randn(3, 4)
    assert_same(model(x), converted(x))


def test_missing_and_unknown_arguments(fast):
    x = torch.zeros(2, 4)
    for args, kwargs, message in [
        ((), {}, "missing"),
        ((x, x), {}, "2 positional"),
        ((x,), {"y": 1}, "'y'"),
        ((x,), {"x": x}, "twice"),
    ]:
        with pytest.raises(t2e.InputError, match=message):
            fast[1](*args, **kwargs)


def test_axes_with_one_name_must_agree():
    converted = t2e.convert(module(lambda self, a, b: a + b), samples=[tuple(torch.randn(2, n, 3)) for n in (2, 4)])
    with pytest.raises(t2e.InputError, match="'b' has shape.*must equal axis 0 of 'a', which is 3"):
        converted(torch.zeros(3, 3), torch.zeros(1, 3))


def test_odd_layouts_and_empty_batches():
    model = module(lambda self, x: self.conv(x).mean((2, 3)), conv=nn.Conv2d(3, 8, 3))
    converted = t2e.convert(model, torch.randn(2, 3, 6, 6), dynamic_axes={"x": {0: "n"}}, profiles={"n": (0, 2, 4)})
    x = torch.randn(4, 3, 6, 6, device=DEVICE)
    shifted = torch.randn(1 + x.numel(), device=DEVICE)[1:].view_as(x)
    for _ in range(3):
        for odd in [
            x.transpose(2, 3),
            x.contiguous(memory_format=torch.channels_last),
            x[:1].expand_as(x),
            shifted,
            x[:0],
            x.cpu(),
        ]:
            assert_same(model(odd.cpu()), converted(odd))


def test_results_are_never_overwritten(fast):
    model, converted = fast
    inputs = torch.randn(6, 2, 4)
    assert_same([model(x) for x in inputs], [converted(x) for x in inputs])


def test_as_part_of_a_larger_module(fast):
    model, converted = fast
    whole = nn.Sequential(converted, nn.Tanh()).to(converted.device).train()
    x = torch.randn(2, 4)
    assert not converted.training
    assert_same(model(x).tanh(), copy.deepcopy(whole)(x))
    with pytest.raises(t2e.InputError, match="cannot be cast"):
        whole.half()
    with pytest.raises(t2e.InputError, match="save"):
        pickle.dumps(converted)
