"""Each speed-up is exact. That is checked in float32 on ONNX Runtime, and then on an engine in float16."""

import numpy as np
import pytest
import torch
import torchvision
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import torch2engine as t2e
from torch2engine._build.optimizations import convolutions, static_profiles
from torch2engine._build.optimizations.catalog import OPTIMIZATIONS
from torch2engine._core.options import Options
from torch2engine._runtime.on_onnxruntime import OnnxRuntimeExecutor
from torch2engine.build import rewriting_for, rewritten

from ...helpers import assert_same, module, randomize


def assert_exact(name, model, *calls):
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    graph = t2e.export_onnx(model.eval(), samples=calls, verify=False)
    arrays = [[tensor.numpy() for tensor in call] for call in calls]
    graph = rewritten(graph, None, rewriting_for(graph, arrays, Options()), OPTIMIZATIONS)
    assert name is None or name in graph.rewrites
    for call, given_arrays in zip(calls, arrays, strict=True):
        assert_same(model(*call), list(map(np.array, OnnxRuntimeExecutor(graph).run_arrays(given_arrays))), 1e-5)
    return graph


def assert_used(name, model, *calls):
    assert_exact(name, model, *calls)
    fast = t2e.convert(model, samples=calls, precision="fp16", fallback="error")
    assert name in fast.report.rewrites
    assert fast.report.reduced_share == 1
    return fast


@pytest.mark.parametrize("dynamic", [False, True])
@given(st.tuples(st.integers(4, 6), st.integers(4, 6)), st.integers(12, 19), st.booleans())
def test_patches(dynamic, window, size, bias):
    calls = [torch.randn(2, 3, size, 13), torch.randn(3, 3, 21, 24)][: 1 + dynamic]
    assert_exact("patch_product", nn.Conv2d(3, 5, window, window, bias=bias), *calls)


@pytest.mark.parametrize(("side", "padding"), [(7, 3), (5, 2), (6, 2), (7, 2), (5, 1), (8, 3)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_stems(side, padding, dynamic):
    calls = [torch.randn(2, 3, 15, 18), torch.randn(3, 3, 20, 13)][: 1 + dynamic]
    name = None if dynamic and side % 2 == 0 else "folded_stem"
    assert_exact(name, nn.Conv2d(3, 6, side, 2, padding), *calls)


@pytest.mark.parametrize(
    ("side", "stride", "padding", "extra"), [(8, 4, 2, 0), (16, 8, 4, 0), (7, 3, 2, 1), (5, 2, 0, 0), (4, 4, 0, 0)]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_upsampling(side, stride, padding, extra, dynamic):
    calls = [torch.randn(2, 16, 7), torch.randn(3, 16, 10)][: 1 + dynamic]
    assert_exact("polyphase_upsampling", nn.ConvTranspose1d(16, 17, side, stride, padding, extra), *calls)


@pytest.mark.parametrize("lengths", [[40], [43], [40, 57]])
def test_wide_dilation(lengths):
    model = nn.Sequential(nn.Conv1d(64, 5, 11, padding=25, dilation=5), nn.Conv1d(5, 5, 3, groups=5))
    assert_exact("dilation_as_rows", model, *(torch.randn(2, 64, length) for length in lengths))


@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 4), st.integers(1, 3), st.integers(1, 2), st.booleans())
@example(1, 1, 0, 1, 1, True)
@example(4, 3, 2, 2, 2, True)
def test_a_convolution_of_any_length(side, stride, padding, dilation, groups, bias):
    layer = nn.Conv1d(16, 6, side, stride, padding, dilation, groups, bias)
    assert_exact("any_length_matmul", layer, *(torch.randn(2 + n % 2, 16, n) for n in (16, 17, 30)))


def test_an_engine_for_sound_of_any_length_has_no_convolution():
    layers = [nn.Conv1d(1, 32, 10, 5), nn.Conv1d(32, 32, 8, padding=4, groups=2), nn.ConvTranspose1d(32, 16, 4, 2)]
    calls = [torch.randn(1, 1, 100), torch.randn(3, 1, 333)]
    fast = assert_used("any_length_matmul", nn.Sequential(*layers), *calls)
    assert not {"Conv", "ConvTranspose"} & fast.engines[0].graph.operators


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("split_depth", [(1, 20)]),
        ("gelu_apart", [(8, 256)]),
        ("gelu_apart", [(2, 20), (9, 230)]),
    ],
)
def test_feed_forward_layers(name, sizes):
    model = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 8))
    assert_used(name, model, *(torch.randn(*size, 8) for size in sizes))


@pytest.mark.parametrize(("stride", "padding"), [(1, 1), (2, 1), (1, 0)])
def test_unrolled_window(stride, padding):
    assert_exact("unrolled_window", nn.Conv2d(512, 8, 3, stride, padding), torch.randn(1, 512, 7, 6))


@pytest.mark.parametrize(("shape", "count", "largest"), [((1, 40_800), 1000, True), ((2, 36_000), 300, False)])
def test_top_k_of_long_rows(shape, count, largest):
    model = module(lambda self, x: x.topk(count, largest=largest))
    x = torch.randperm(shape[0] * shape[1]).view(shape).float()
    assert_exact("top_k_in_parts", model, x)
    assert_same(model(x), t2e.convert(model, x)(x))


def test_convolutions_whose_length_the_data_decides():
    layers = [nn.Conv1d(4, 16, 5, padding=6, dilation=3), nn.ConvTranspose1d(16, 16, 4, 2, 1), nn.Conv1d(16, 4, 1)]
    model = module(lambda self, x: self.body(x[:, :, x[0, 0] > -0.5]), body=nn.Sequential(*layers))
    assert_used("product_behind_data", model, torch.randn(1, 4, 30))


def test_a_convolutional_network():
    stem, excite = nn.Conv2d(3, 16, 7, 2, 3), torchvision.ops.SqueezeExcitation(16, 8)
    model = nn.Sequential(stem, nn.BatchNorm2d(16), excite, nn.Conv2d(16, 16, 1))
    assert_used("folded_stem", model, torch.randn(2, 3, 32, 32), torch.randn(3, 3, 37, 40))
    assert_exact("pooled_product", model, torch.randn(2, 3, 32, 32), torch.randn(3, 3, 37, 40))


@pytest.mark.slow
@pytest.mark.parametrize("batches", [[2], [2, 3]])
def test_a_vision_transformer(batches):
    model = randomize(torchvision.models.VisionTransformer(16, 4, 2, 2, 32, 64, num_classes=5))
    calls = [torch.randn(batch, 3, 16, 16) for batch in batches]
    assert_exact("transpose_after_product", model, *calls)
    assert_exact("needless_transposes", model, *calls)
    assert_used("only_used_rows", model, *calls)


def test_rows_that_something_else_reads_are_all_computed():
    model = module(lambda self, x: ((y := self.layer(x).relu())[:, 0], y.sum(1)), layer=nn.Linear(4, 4))
    assert_exact(None, model, torch.randn(2, 3, 4))


@pytest.mark.parametrize("sizes", [[(3, 6)], [(3, 6), (4, 9)]])
def test_masked_attention(sizes):
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
    calls = [(torch.randint(50, size), torch.ones(size, dtype=torch.long).tril(-1)) for size in sizes]
    model = module(lambda self, ids, mask: self.bert(ids, mask)[0], bert=transformers.BertModel(config))
    assert_exact("fused_projections", randomize(model), *calls)
    assert_used("row_factor_after_product", model, *calls)


def attend(query, key, value):
    heads = [each.unflatten(-1, (2, -1)).transpose(1, 2) for each in (query, key, value)]
    return (heads[0] @ heads[1].transpose(2, 3) / 2).softmax(-1) @ heads[2]


ATTENTION = {
    "a key with no bias": lambda self, x: attend(self.query(x) * 0.3, self.key(x), self.value(x)),
    "packed": lambda self, x: attend(*self.packed(x).split(8, -1)),
    "packed, on flat rows": lambda self, x: attend(*self.packed(x.view(-1, 8)).view(x.shape[0], -1, 24).split(8, 2)),
    "time first": lambda self, x: self.torch(x, x, x, need_weights=False)[0],
}


def attention(forward):
    layers = {"query": nn.Linear(8, 8), "key": nn.Linear(8, 8, bias=False), "value": nn.Linear(8, 8)}
    own = nn.MultiheadAttention(8, 2, batch_first=True)
    return randomize(module(forward, **layers, packed=nn.Linear(8, 24), torch=own))


@pytest.mark.parametrize("sizes", [[(3, 3)], [(1, 5), (3, 7)]])
@pytest.mark.parametrize("form", ATTENTION)
def test_projections_in_any_form(form, sizes):
    name = None if form == "time first" else "fused_projections"
    assert_exact(name, attention(ATTENTION[form]), *(torch.randn(*size, 8) for size in sizes))


def test_projections_that_something_else_reads_stay():
    model = attention(lambda self, x: (attend(self.query(x), key := self.key(x), self.value(x)), key + 1))
    assert "fused_projections" not in assert_exact(None, model, torch.randn(2, 5, 8)).rewrites


def test_fused_projections_are_refitted():
    model, x = attention(ATTENTION["a key with no bias"]), torch.randn(2, 5, 8)
    fast = t2e.convert(model, x, precision="fp16", refittable=True)
    assert "fused_projections" in fast.report.rewrites
    fast.refit(randomize(model))
    assert_same(model(x), fast(x), 1e-2)


@pytest.mark.parametrize("cubic", [0.044715, 0.05])
def test_only_the_tanh_form_of_gelu_becomes_one_operator(cubic):
    model = module(lambda self, x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + cubic * x**3))))
    assert ("tanh_gelu" in assert_exact(None, model, 3 * torch.randn(4, 9)).rewrites) == (cubic == 0.044715)


def test_a_norm_over_the_pixels_of_a_channels_last_image():
    model = module(lambda self, x: self.layer(x).relu().norm(dim=(1, 2), keepdim=True), layer=nn.Linear(8, 512))
    assert_used("partial_sums", model, torch.randn(2, 30, 35, 8))


def test_a_dynamic_engine_gets_profiles_for_single_shapes(tmp_path):
    model = nn.Linear(1024, 1024).eval()
    fast = t2e.convert(model, torch.randn(8, 1024), dynamic_axes={"input": {0: "n"}}, profiles={"n": (1, 8, 32)})
    assert fast.report.profiles == ({"n": (1, 8, 32)},)
    assert [sizes["n"] for sizes in fast.report.static_speed_at] == [8]
    fast.save(tmp_path / "m.t2e")
    loaded = t2e.load(tmp_path / "m.t2e")
    for batch, profile in ((1, 0), (2, 0), (8, 1), (32, 0)):
        x = torch.randn(batch, 1024)
        assert loaded._program.engine_spec.admit([x.shape], ["float32"]) == profile
        assert_same(model(x), loaded(x))


def test_a_very_large_graph_gets_no_static_profile_unasked(monkeypatch):
    monkeypatch.setattr(static_profiles, "MOST_NODES", 0)
    fast = t2e.convert(nn.Linear(1024, 1024).eval(), samples=[torch.randn(8, 1024), torch.randn(2, 1024)])
    assert not fast.report.static_speed_at


@pytest.mark.filterwarnings("ignore:.*Nothing was tuned")
def test_tuning_adds_static_profiles(monkeypatch):
    monkeypatch.setattr(static_profiles, "MOST_NODES", 0)
    options = {"dynamic_axes": {"input": {0: "n"}}, "profiles": {"n": (1, 3, 6)}, "tune": True}
    model, x = nn.Linear(1024, 1024).eval(), torch.randn(4, 1024)
    fast = t2e.convert(model, x[:3], **options)
    assert [sizes["n"] for sizes in fast.report.static_speed_at] == [3, 6, 1, 2, 4]
    assert_same(model(x), fast(x))


def test_profile_names_submodules(capsys):
    model = module(lambda self, x: self.head(self.body(x).relu()), body=nn.Conv2d(8, 64, 3), head=nn.Conv2d(64, 8, 3))
    x = torch.randn(4, 8, 32, 32)
    layers = t2e.convert(model, x).profile(x)
    assert {"body", "head"} <= {name for layer in layers for name in layer.submodules}
    assert all(layer.milliseconds >= 0 for layer in layers) and sum(layer.milliseconds for layer in layers) > 0
    assert "head" in capsys.readouterr().out


@pytest.mark.no_gpu
def test_tuning_without_a_gpu_says_so():
    with pytest.warns(t2e.ConversionWarning, match="Nothing was tuned"):
        assert t2e.convert(nn.Linear(2, 2), torch.ones(1, 2), tune=True).report.speedup is None


@pytest.mark.gpu
def test_tuning_times_both_forms_and_the_report_has_the_speed_up():
    model, x = nn.Conv2d(3, 64, 7, 2, 3).cuda(), torch.randn(8, 3, 64, 64).cuda()
    fast = t2e.convert(model, x, precision="fp16", tune=True)
    assert any("ms with folded_stem" in note for note in fast.report.notes)
    assert fast.report.speedup == fast.report.milliseconds["PyTorch"] / fast.report.milliseconds["converted"]
    assert_same(model(x), fast(x), 1e-2)


@pytest.mark.parametrize(("rows", "keys", "is_transposed"), [(1, 600, False), (3, 16, True)])
def test_attention_from_one_query(rows, keys, is_transposed):
    attention = nn.functional.scaled_dot_product_attention
    model = module(lambda self, q, k, v: attention(q, k, v.transpose(2, 3) if is_transposed else v))
    call = tuple(torch.randn(1, 3, count, 16) for count in (rows, keys, keys))
    fast = t2e.convert(model, tuple(each.half() for each in call), fallback="error")
    assert fast.report.rewrites["one_query_as_sums"] == 2
    assert_same(model(*call), fast(*(each.half() for each in call)).float(), 5e-3)


@pytest.mark.parametrize("pool", [nn.AdaptiveAvgPool2d(1), lambda x: x.mean((-2, -1))], ids=["pool", "mean"])
def test_the_mean_of_a_large_image(pool):
    model = module(lambda self, x: pool(self.conv(x).relu()), conv=nn.Conv2d(2, 96, 1))
    assert_exact("mean_as_matmul", model, torch.randn(4, 2, 55, 57))
    assert "mean_as_matmul" not in assert_exact(None, model, torch.randn(4, 2, 7, 7)).rewrites


@pytest.mark.parametrize(("shape", "kept"), [((16, 8, 28, 28), []), ((4, 8, 55, 57), ["MatMul"])])
def test_the_mean_is_in_float16_up_to_1024_pixels(shape, kept):
    model = nn.Sequential(nn.Conv2d(8, 96, 1), nn.AdaptiveAvgPool2d(1))
    report = t2e.convert(model, torch.rand(shape), precision="fp16", fallback="error").report
    assert "mean_as_matmul" in report.rewrites
    assert [each["operator"] for each in report.kept_in_float32] == kept


@pytest.mark.parametrize(("dilation", "padding", "bias"), [((17, 17), 17, True), ((2, 20), (0, 21), False)])
def test_a_widely_dilated_convolution_is_one_matmul(dilation, padding, bias, monkeypatch):
    monkeypatch.setattr(convolutions, "_MANY_PRODUCTS", 0)
    model = nn.Conv2d(16, 8, 3, padding=padding, dilation=dilation, bias=bias)
    assert_exact("matmul_before_shifts", model, torch.randn(2, 16, 23, 29))


def test_the_first_layer_on_a_waveform():
    assert_used("waveform_matmul", nn.Conv1d(1, 256, 10, 5, 2), torch.randn(2, 1, 11_000))


def test_a_weights_norm_is_computed_before_the_build():
    model = nn.utils.parametrizations.weight_norm(nn.Conv1d(128, 64, 128), dim=2)
    fast = t2e.convert(model, torch.randn(1, 128, 130), precision="fp16", fallback="error")
    assert "Sqrt" not in fast._program.parts[0].graph.operators


def test_at_varying_lengths_no_matmul_takes_in_gelu():
    """TensorRT-RTX would compile that kernel for each length."""
    layers = {"conv": nn.Conv1d(8, 64, 2, 2), "linear": nn.Linear(64, 64)}
    gelu = nn.functional.gelu
    model = module(lambda self, x: gelu(self.linear(gelu(self.conv(x)).transpose(1, 2))), **layers)
    fast = assert_used("gelu_apart", model, torch.randn(1, 8, 20), torch.randn(2, 8, 90))
    assert fast.report.rewrites["unfused_result"] == 1
