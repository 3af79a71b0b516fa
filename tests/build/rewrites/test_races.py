"""Products whose results meet. A hyperbolic tangent makes a kernel slow to write, which a race needs."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch2engine as t2e
from torch2engine import build

from ...helpers import DEVICE, assert_converts, assert_graph_converts, assert_same, graph, module

# Each takes four layers and the result of the first.
RACING = {
    "gate": lambda m, x: m.b(x).tanh() * m.c(x).sigmoid(),
    "residual of one layer": lambda m, x: m.b(x).relu() + x,
    "projected residual": lambda m, x: m.c(m.b(x).relu()).tanh() + m.d(x),
    "joined halves": lambda m, x: torch.cat([m.b(x)[:, :4], m.c(x)[:, 4:]], 1) - m.d(x),
    "choice": lambda m, x: torch.where(torch.arange(x.shape[-1], device=x.device) % 2 == 0, m.b(x).tanh(), m.c(x)),
}
SAFE = {
    "residual of two layers": lambda m, x: m.c(m.b(x).tanh()).sigmoid() * x,
    "one product twice": lambda m, x: (y := m.b(x)) * y.sigmoid(),
    "softmax in between": lambda m, x: m.b(x.softmax(1) * 99).sigmoid() * x,
    "operand from a softmax": lambda m, x: m.b(y := (x.softmax(1) * 99).tanh()).sigmoid() * y,
    "operand from a pool": lambda m, x: m.b(y := F.max_pool2d(x, 3, 1, 1)).sigmoid() * y,
    "operand from a resize": lambda m, x: m.b(x).sigmoid() * F.interpolate(m.c(x)[..., ::2, ::2], scale_factor=2.0),
    "squeeze and excitation": lambda m, x: x * m.b(x.mean((2, 3), keepdim=True)).sigmoid(),
    "two factors": lambda m, x: (m.b(x).tanh().flatten(2) @ (x.flatten(2).mT / 99)).unflatten(2, (4, -1)),
}
FORMS = {**RACING, **SAFE}


def model_of(form, channels):
    layers = {name: nn.Conv2d(channels, channels, 3, padding=1) for name in "abcde"}
    return module(lambda self, x: self.e(FORMS[form](self, self.a(x).tanh())), **layers)


def differing_calls(fast, *shape):
    """Two inputs take turns, so that what the last call left in memory is wrong for this one."""
    inputs = torch.randn(2, *shape, device=DEVICE)
    results = [fast(inputs[turn % 2]) for turn in range(400)]
    return sum(not torch.equal(result, results[turn % 2 - 2]) for turn, result in enumerate(results[4:]))


@pytest.mark.parametrize("form", FORMS)
def test_only_operands_that_may_race_are_unfused(form):
    fast = assert_converts(model_of(form, 8), torch.randn(2, 8, 6, 4))
    assert fast.report.rewrites.get("unfused_operands", 0) == (form in RACING)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([torch.add, torch.mul, torch.sub]))
def test_unfused_operands_broadcast_and_keep_nan_and_infinity(rows, columns, join):
    model = module(lambda self, x, y: join(self.a(x), self.b(y)), a=nn.Linear(1, columns), b=nn.Linear(3, columns))
    odd = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]])
    calls = [(torch.cat([torch.randn(n, 1), odd]), torch.randn(1, 3)) for n in (rows, rows + 2)]
    assert_converts(model, *calls, rewrite="unfused_operands")


GATES = {
    "geglu": lambda value, gate: value * F.gelu(gate),
    "swiglu": lambda value, gate: value * F.silu(gate),
    "no gate": lambda value, gate: value @ gate.mT @ value / 99,
}


def gated(kind, width, bias=True):
    def forward(self, x):
        return self.b(GATES[kind](*self.a(x).chunk(2, -1)))

    return module(forward, a=nn.Linear(width, 8 * width, bias), b=nn.Linear(4 * width, width))


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize(("kind", "bias"), [("geglu", True), ("swiglu", False), ("no gate", True)])
def test_a_linear_layer_whose_halves_gate_each_other_stays_whole(kind, bias, exporter):
    fast = assert_converts(gated(kind, 8, bias), torch.randn(2, 5, 8), exporter=exporter)
    assert fast.report.rewrites.get("unfused_gate", 0) == (kind != "no gate")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["geglu", "swiglu"])
def test_a_gate_in_float16_keeps_its_bias(kind):
    model, x = gated(kind, 320).to(DEVICE, torch.half), torch.randn(2, 4096, 320, device=DEVICE).half()
    assert_same(model(x), t2e.convert(model, x, verify=False, fallback="error")(x), 5e-3)


def test_a_bias_that_is_a_product_is_unfused():
    model = graph("g (float[4,4] x, float[4,4] w) => (float[4,4] y) { c = MatMul(w, x) y = Gemm(x, w, c) }")
    assert_graph_converts(model, {name: torch.randn(4, 4).numpy() for name in "xw"}, rewrite="unfused_operands")


def test_products_in_a_loop_are_unfused():
    """The state has a name such as an earlier rewrite gives, which a new value must not take."""
    text = """g (float[4,4] x, float[4,4] w) => (float[4,4] y) <int64 n = {3}, bool go = {1}> {
        y = Loop(n, go, x) <body = step (int64 i, bool c, float[4,4] STATE) => (bool d, float[4,4] k) {
            d = Identity(c) p = MatMul(STATE, w) q = Tanh(p) k = Add(q, STATE) }> }"""
    model = graph(text.replace("STATE", '"t2e.0"'))
    assert_graph_converts(model, {name: torch.randn(4, 4).numpy() for name in "xw"}, rewrite="unfused_operands")


def test_a_loop_with_no_product_is_left_alone():
    model = module(lambda self, x, to: torch.zeros_like(x).scatter_add(0, to, self.a(x)), a=nn.Linear(4, 4))
    fast = assert_converts(model, (torch.randn(6, 4), torch.randint(6, (6, 4))), rewrite="scatter_elements_reduction")
    assert "unfused_operands" not in fast.report.rewrites


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_call_gives_the_same_result(form, precision):
    model, x = model_of(form, 256), torch.randn(1, 256, 40, 40)
    fast = t2e.convert(model, x, precision=precision, verify=False, fallback="error")
    assert differing_calls(fast, *x.shape) == 0
    assert_same(model(x), fast(x), 1e-2)


@pytest.mark.gpu
def test_a_saved_plan_that_may_race_is_rebuilt(tmp_path, monkeypatch):
    model, x, path = model_of("gate", 256), torch.randn(1, 256, 40, 40), tmp_path / "m.t2e"
    with monkeypatch.context() as patch:
        patch.setattr(build, "rewrites_at_build", lambda variant: [])
        t2e.convert(model, x, precision="fp16", verify=False).save(path)
    with pytest.warns(t2e.ConversionWarning, match="may race.*rebuilt"):
        loaded = t2e.load(path)
    assert differing_calls(loaded, *x.shape) == 0
    assert_same(model(x), loaded(x), 1e-2)
    loaded.save(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", t2e.ConversionWarning)
        t2e.load(path, cache=False)
