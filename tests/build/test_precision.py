import weakref

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._build.rewrites import catalog

from ..cases import small_models
from ..helpers import assert_same, graph, module, randomize, relative_error, run_onnx, small_cnn


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, width)).eval()


def reasons(fast):
    return {layer["submodule"] or layer["operator"]: layer["reason"] for layer in fast.report.kept_in_float32}


def weight_types(fast):
    return {weight.dtype for weight in fast.engines[0].graph.weights.values() if len(weight.shape) > 1}


@pytest.mark.parametrize(("precision", "dtype", "tolerance"), [("fp16", "float16", 1e-2), ("bf16", "bfloat16", 5e-2)])
def test_products_are_narrow_norms_are_not_and_the_edges_keep_their_types(precision, dtype, tolerance, tmp_path):
    model, x = mlp(), torch.randn(4, 32)
    fast = t2e.convert(model, x, samples=[x[:2]], precision=precision)
    assert (fast.report.precision, fast.report.reduced_share, fast.report.tolerance) == (dtype, 1, tolerance)
    assert (weight_types(fast), reasons(fast)) == ({dtype}, {"2": "a norm"})
    assert "100.0% of the FLOPs" in str(fast.report)
    onnx.checker.check_model(fast.engines[0].graph.model, full_check=True)
    fast.save(tmp_path / "m.t2e")
    for each in (fast, t2e.load(tmp_path / "m.t2e")):
        assert_same(model(x[:3]), each(x[:3]), tolerance)
        assert relative_error(model(x[:3]).detach(), each(x[:3])) > tolerance / 200


def test_squares_that_would_overflow_stay_in_float32():
    model, calls = small_models.fp16_norm_overflow()
    fast = t2e.convert(model, samples=calls, precision="fp16", verify=False)
    assert fast.report.reduced_share == 1
    assert_same(model(calls[0][0] * 20), fast(calls[0][0] * 20), 1e-2)


@pytest.mark.parametrize(("gain", "reason"), [(3e4, "values reach"), (1e-6, "values stay below")])
def test_only_the_products_out_of_range_stay_in_float32(gain, reason):
    layers = {name: nn.Linear(16, 16, bias=False) for name in "abc"}
    model = module(lambda self, x: self.c(self.b(self.a(x) * gain) / gain), **layers)
    x = torch.randn(8, 16)
    fast = t2e.convert(model, x, precision="fp16", verify=False)
    assert fast.report.reduced_share == pytest.approx(2 / 3)
    assert reasons(fast)["b"].startswith(reason)
    assert_same(model(x), fast(x), 1e-2)


def test_a_mask_constant_is_safe_though_no_sample_uses_it():
    def attend(self, x, mask):
        scores = self.query(x) @ x.transpose(1, 2) + (1 - mask[:, None]) * torch.finfo(torch.float32).min
        return self.out(scores.softmax(-1) @ x)

    model, x = module(attend, query=nn.Linear(8, 8), out=nn.Linear(8, 8)), torch.randn(2, 5, 8)
    fast = t2e.convert(model, (x, torch.ones(2, 5)), precision="fp16")
    mask = torch.tensor([[1.0, 1, 0, 0, 0], [0] * 5])
    assert fast.report.reduced_share == 1
    assert_same(model(x, mask), fast(x, mask), 1e-2)


def test_index_and_box_arithmetic_stays_exact():
    def locate(self, x):
        features = self.body(x)
        return self.head(features), (features * 0.001 + 3000.5).floor().long(), features * 0.001 + 1000.25

    model, x = module(locate, body=nn.Linear(16, 16), head=nn.Linear(16, 16)), torch.randn(4, 16)
    fast = t2e.convert(model, x, precision="fp16", verify=False)
    _, cells, boxes = fast(x)
    assert fast.report.reduced_share == 1
    assert cells.unique().tolist() == [3000]
    assert (boxes.cpu() - model(x)[2]).abs().max() < 1e-3


def test_the_float32_set_widens_until_verification_passes():
    """The middle layer adds an offset that the next takes away, which leaves little but float16's rounding."""
    layers = [nn.Linear(64, 64) for _ in range(6)]
    with torch.no_grad():
        layers[2].bias += 500
        layers[3].bias -= layers[3].weight.sum(1) * 500
    model, x = nn.Sequential(*layers).eval(), torch.randn(16, 64)
    fast = t2e.convert(model, x, precision="fp16")
    assert {name for name, reason in reasons(fast).items() if "verification" in reason} == {"2", "3"}
    assert "did not verify" in fast.report.notes[0]
    assert_same(model(x), fast(x), 1e-2)


def test_a_tolerance_that_only_float32_meets_is_met_and_reported():
    model, x = mlp(), torch.randn(4, 32)
    with pytest.warns(t2e.ConversionWarning, match="No matmul or convolution could run in bf16"):
        fast = t2e.convert(model, x, precision="bf16", tolerance=1e-4)
    assert (fast.report.precision, weight_types(fast)) == ("float32", {"float32"})


@pytest.mark.no_gpu
def test_overflow_shows_without_a_gpu():
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    fast = t2e.convert(model, x, precision="fp16", guards=False)
    assert not fast(x * 1e6).isfinite().all()


def test_subgraphs_are_reduced_too():
    model = graph("""
        g (float[2,8] x, bool flag) => (float[2,8] y, float[3,2,8] all) <int64 three = {3}, bool yes = {1}> {
            z, all = Loop(three, yes, x) <body = b (int64 i, bool c, float[2,8] h)
                                             => (bool d, float[2,8] n, float[2,8] s) {
                d = Identity(c)  p = MatMul(h, w)  n = Tanh(p)  s = Identity(n)
            }>
            y = If(flag) <then_branch = t () => (float[2,8] a) { a = MatMul(x, w) },
                          else_branch = e () => (float[2,8] b) { b = MatMul(x, w) }>
        }""")
    random = np.random.default_rng(0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.3, (8, 8)).astype("f"), "w"))
    feed = {"x": random.normal(size=(2, 8)).astype("f"), "flag": np.array(True)}
    fast = t2e.convert(model, feed, precision="fp16")
    assert fast.report.reduced_share == pytest.approx(2 / 3, abs=0.2)
    assert list(reasons(fast).values()) == ["no sample reaches it"]
    for each in (feed, {**feed, "flag": np.array(False)}):
        assert_same(run_onnx(model, each), fast(**each), 1e-2)


@pytest.mark.parametrize("precision", ["fp16", "fp32", "bf16"])
def test_a_half_model_takes_any_precision(precision):
    model, x = mlp().half(), torch.randn(4, 32).half()
    fast = t2e.convert(model, x, precision=precision)
    assert fast.report.precision == {"fp16": "float16", "fp32": "float32", "bf16": "bfloat16"}[precision]
    assert_same(model(x), fast(x), 5e-2)


def test_fp32_has_no_tf32():
    model, x = mlp(256), torch.randn(64, 256)
    fast = t2e.convert(model, x, precision="fp32")
    assert (fast.report.tolerance, fast.engines[0].tf32) == (1e-3, False)
    assert_same(model(x), fast(x), 3e-5)


@pytest.mark.parametrize(("precision", "dtype"), [("int8", "int8"), ("fp8", "float8_e4m3fn")])
def test_quantized_weights_have_a_scale_for_each_channel(precision, dtype):
    model = mlp()
    with torch.no_grad():
        model[3].weight *= torch.logspace(-3, 0, 32)[:, None]
        model[3].bias.zero_()
    fast = t2e.convert(model, samples=(torch.randn(8, 32) for _ in range(5)), precision=precision)
    x = torch.randn(8, 32)
    assert (fast.report.precision, fast.report.reduced_share, fast.report.tolerance) == (dtype, 1, 0.15)
    assert 1e-3 < relative_error(model(x)[:, :4].detach(), fast(x)[:, :4]) < 0.15


def test_a_quantized_graph_passes_through():
    x = torch.randn(8, 32)
    first = t2e.convert(mlp(), x, precision="int8")
    again = t2e.convert(first.engines[0].graph.model, x, precision="int8")
    counts = [[node.op_type for node in each.engines[0].graph.model.graph.node] for each in (first, again)]
    assert counts[0].count("DequantizeLinear") == counts[1].count("DequantizeLinear") == 4
    assert_same(first(x), again(x), 2e-2)


@pytest.mark.filterwarnings("ignore:.*could run in int8")
def test_an_int8_convolution_is_quantized_or_reported_in_float32():
    model, x = randomize(small_cnn()), torch.randn(4, 3, 16, 16)
    fast = t2e.convert(model, x, precision="int8", fallback="error")
    if fast.report.reduced_share < 1:
        assert torch.cuda.is_available()
        kept = [layer["reason"] for layer in fast.report.kept_in_float32 if layer["operator"] == "Conv"]
        assert kept == ["the build failed without it"] * 2
    assert_same(model(x), fast(x), 0.15)


def routed(self, x):
    """A router whose best two scores are too close for float16 to tell apart."""
    features = self.body(x)
    chosen = (self.router(features) + 4).argmax(-1)
    return self.head(features + self.experts(chosen))


def routed_parts():
    parts = {"body": nn.Linear(32, 32), "router": nn.Linear(32, 4), "head": nn.Linear(32, 128)}
    with torch.no_grad():
        parts["router"].weight *= 1e-2
        parts["router"].bias.fill_(4)
    return {**parts, "experts": nn.Embedding(4, 32)}


def test_layers_before_a_selection_stay_in_float32_where_rounding_changes_it():
    model, x = module(routed, **routed_parts()), torch.randn(16, 32)
    fast = t2e.convert(model, x, precision="fp16", fallback="error")
    assert {name for name, reason in reasons(fast).items() if "what the model selects" in reason} == {"body", "router"}
    assert 0.7 < fast.report.reduced_share < 0.8
    assert "simulated in PyTorch" in fast.report.attempts[0]["failure"]
    assert_same(model(x), fast(x), 1e-2)


def test_parts_that_pass_alone_but_not_together_go_to_float32():
    def forward(self, x):
        return routed(self, x) * float(x.numpy(force=True).max())

    model, calls = module(forward, **routed_parts()), [torch.randn(8192, 32), torch.randn(8192, 32) * 2]
    with pytest.warns(t2e.ConversionWarning, match="No matmul or convolution could run in fp16"):
        fast = t2e.convert(model, samples=calls, precision="fp16", exporter="torchscript")
    assert "All parts are in float32" in fast.report.notes[1]
    assert_same(model(calls[1]), fast(calls[1]))


def test_weight_norm_in_a_half_model():
    """The norm is over 8192 weights, whose squares float16 cannot add up."""
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(256, 256, 8, groups=8), dim=2)
    model, x = conv.eval().half(), torch.randn(1, 256, 20).half()
    fast = t2e.convert(model, x, fallback="error")
    assert (len(fast.report.attempts), fast.report.precision) == (1, "float16")
    assert_same(model(x), fast(x), 1e-2)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_half_model_with_an_inexact_activation_keeps_its_matmuls_in_float16(precision, monkeypatch):
    def inexact(node, ops):
        return ops.Tanh(ops.Mul(node.inputs[0], 1.05)) if is_original(node) else None

    def is_original(node):
        return node.inputs[0].dtype.bitwidth == 16 and not node.name.startswith("t2e.")

    monkeypatch.setattr(catalog, "_registered", [])
    t2e.register_rewrite("Tanh")(inexact)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).half(), torch.randn(4, 32).half()
    fast = t2e.convert(model, x, precision=precision, fallback="error", refittable=True)
    retries = ["float32 accumulation"] * (fast.backend == "tensorrt") + ["elementwise layers in float32"]
    assert [each["strategy"].partition(", ")[2] for each in fast.report.attempts[1:]] == retries
    assert (fast.report.reduced_share, weight_types(fast)) == (1, {"float16"})
    fast.refit(randomize(model))
    assert_same(model(x), fast(x), 1e-2)


def test_addcmul_before_a_norm_in_a_half_model():
    model = module(lambda self, x: self.norm(self.layer(torch.addcmul(x, x, x))), layer=mlp()[0], norm=nn.LayerNorm(32))
    model, x = model.half(), torch.randn(4, 32).half()
    fast = t2e.convert(model, x, fallback="error")
    assert (len(fast.report.attempts), weight_types(fast)) == (1, {"float16"})
    assert_same(model(x), fast(x), 1e-2)


def test_a_norm_whose_scale_has_another_type():
    model = module(lambda self, x: nn.functional.layer_norm(x, (8,), self.scale), scale=torch.rand(8))
    x = torch.randn(4, 8).half()
    fast = t2e.convert(model, x, fallback="error", exporter="torchscript")
    assert (len(fast.report.attempts), fast.report.rewrites["norm_of_one_type"]) == (1, 1)
    assert_same(model(x), fast(x), 1e-2)


def test_attention_scores_that_would_overflow_stay_in_float32():
    """PyTorch's fused attention never shows its scores."""

    def attend(self, x):
        query = self.query(x)[None, None] * 300
        return self.out(nn.functional.scaled_dot_product_attention(query, query, x[None, None]))

    model, x = module(attend, query=nn.Linear(16, 16), out=nn.Linear(16, 16)), torch.randn(6, 16)
    fast = t2e.convert(model, x, precision="fp16", verify=False)
    assert any(
        layer["operator"] == "MatMul" and "values reach" in layer["reason"] for layer in fast.report.kept_in_float32
    )
    assert_same(model(x), fast(x), 1e-2)


def test_samples_are_taken_one_at_a_time_and_not_kept_in_memory():
    alive = weakref.WeakSet()

    def samples():
        for _ in range(30):
            assert len(alive) <= 3
            alive.add(x := torch.randn(4, 32))
            yield x

    fast = t2e.convert(mlp(), samples=samples(), precision="int8")
    assert len(fast.report.checked) == 31


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "half"}, t2e.InputError, "precision='half'.*fp16"),
        ({"precision": "fp8", "opset": 17, "fallback": "error"}, t2e.BuildError, "needs opset 19"),
    ],
)
def test_bad_choices_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        t2e.convert(mlp(), torch.randn(2, 32), **options)
