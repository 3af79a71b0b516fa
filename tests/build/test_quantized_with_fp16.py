import numpy as np
import onnx
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._build.precision.mixed import MixedPrecision
from torch2engine._cli.main import main
from torch2engine._core.graph.analysis import producer, typed
from torch2engine._core.options import Options
from torch2engine._runtime.on_onnxruntime import OnnxRuntimeExecutor
from torch2engine.build import rewriting_for

from ..helpers import QUICK, assert_same, module, relative_error
from .test_precision import mlp, weight_types

BOTH = pytest.mark.parametrize(("precision", "dtype"), [("int8+fp16", "int8"), ("fp8+fp16", "float8_e4m3fn")])


def nodes(graph, operator):
    return [node for node in typed(graph).graph if node.op_type == operator]


def quantized_inputs(node):
    return [producer(value, "DequantizeLinear") is not None for value in node.inputs]


def pair_types(graph):
    return {node.outputs[0].dtype.numpy().name for node in nodes(graph, "DequantizeLinear")}


def mixed(model, x, precision):
    graph, calls = t2e.export_onnx(model, x, simplify=False), [[x.numpy()]]
    return MixedPrecision(graph, precision, calls, rewriting_for(graph, calls, Options()), None)


def residual_network():
    def forward(self, x):
        x = self.up(x).relu()
        x = (self.b(self.a(x).relu()) + x).relu()
        x = (self.shortcut(x) + self.d(self.depthwise(self.c(x).relu()))).relu()
        return self.head(self.pool(x).flatten(1))

    layers = {name: nn.Conv2d(16, 16, 3, padding=1) for name in ("a", "b", "c", "d", "shortcut")}
    layers.update(up=nn.ConvTranspose2d(16, 16, 2, 2), depthwise=nn.Conv2d(16, 16, 3, padding=1, groups=16))
    return module(forward, **layers, pool=nn.AdaptiveAvgPool2d(1), head=nn.Linear(16, 16)), torch.randn(2, 16, 4, 4)


@BOTH
def test_layers_are_quantized_and_the_rest_is_float16(precision, dtype, tmp_path):
    def attend(self, x):
        return self.mlp((self.query(x) @ x.transpose(1, 2) / 6).softmax(-1) @ x)

    model, samples = module(attend, query=nn.Linear(32, 32), mlp=mlp()), [torch.randn(2, 16, 32) for _ in range(4)]
    fast = t2e.convert(model, samples=samples, precision=precision, cache=True)
    report, graph = fast.report, fast.engines[0].graph
    assert (report.precision, report.reduced_share, report.tolerance) == (f"{dtype}+float16", 0.75, 0.15)
    assert report.notes[-1] == "In float16, and not quantized: 2 MatMul (no quantized form)."
    assert pair_types(graph) == {"float32"}  # In float16, the sums of a quantized matmul would overflow.
    kinds = {(all(quantized_inputs(node)), node.outputs[0].dtype.numpy().name) for node in nodes(graph, "MatMul")}
    assert kinds == {(True, "float32"), (False, "float16")}
    assert {node.outputs[0].dtype.numpy().name for node in nodes(graph, "Softmax")} == {"float16"}
    onnx.checker.check_model(graph.model, full_check=True)
    fast.save(tmp_path / "m.t2e")
    cached, x = t2e.convert(model, samples=samples, precision=precision, cache=True), torch.randn(2, 16, 32)
    assert cached.report.from_cache
    for each in (fast, cached, t2e.load(tmp_path / "m.t2e")):
        assert each.report.precision == report.precision
        assert 2e-3 < relative_error(model(x).detach(), each(x)) < 0.15
    with pytest.raises(t2e.InputError, match="would clip it"):
        fast(x * 100)
        fast.synchronize()


def test_the_cache_tells_the_precisions_apart():
    model, x = mlp(), torch.randn(8, 32)
    first, second = (
        t2e.convert(model, x, precision=each, cache=True, simplify=False) for each in ("int8+fp16", "int8")
    )
    assert (second.report.from_cache, second.report.precision, weight_types(second)) == (False, "int8", {"float32"})
    assert_same(first(x), second(x), 3e-2)


@pytest.mark.parametrize("precision", ["int8+fp16", "fp8+fp16", "int8"])
def test_pairs_between_convolutions(precision):
    model, x = residual_network()
    graph, more = mixed(model, x, precision).default().graph, precision != "int8"
    identity, projected = nodes(graph, "Add")
    assert (quantized_inputs(identity), quantized_inputs(projected)) == ([False, more], [more, False])
    assert quantized_inputs(nodes(graph, "GlobalAveragePool")[0]) == [more]
    assert quantized_inputs(nodes(graph, "ConvTranspose")[0])[:2] == [more, more]
    assert (identity.inputs[1].name == nodes(graph, "Conv")[0].inputs[0].name) == more
    assert {node.outputs[0].dtype.numpy().name for node in nodes(graph, "Conv")} == {"float16" if more else "float32"}
    assert_same([model(x)], OnnxRuntimeExecutor(graph).run_arrays([x.numpy()]), 0.05)


def test_convolutions_that_do_not_build_quantized_go_to_float16():
    reduced = mixed(*residual_network(), "int8+fp16").plainest()
    assert {node.outputs[0].dtype.numpy().name for node in nodes(reduced.graph, "Conv")} == {"float16"}
    assert len(nodes(reduced.graph, "QuantizeLinear")) == 2
    assert reduced.notes == ["In float16, and not quantized: 6 Conv (the build failed without it)."]


@BOTH
def test_a_residual_network_builds(precision, dtype):
    """On the H100 and H200, TensorRT-RTX builds no quantized convolution."""
    model, x = residual_network()
    fast = t2e.convert(model, x, precision=precision, fallback="error", simplify=False)
    assert fast.report.precision == f"{dtype}+float16"
    assert len(fast.report.attempts) == 1 or torch.cuda.is_available()
    assert_same(model(x), fast(x), 0.15)


@pytest.mark.parametrize("gain", [3e4, 1e-3])
def test_a_layer_beyond_float16_gets_float32_scales(gain):
    layers = {name: nn.Conv1d(16, 16, 1, bias=False) for name in "abc"}
    model, x = module(lambda self, x: self.c(self.b(self.a(x) * gain) / gain), **layers), torch.randn(1, 16, 8)
    reduced = mixed(model, x, "int8+fp16").default()
    layers = [node for node in typed(reduced.graph).graph if all(quantized_inputs(node)[:2]) and len(node.inputs) > 1]
    assert [node.outputs[0].dtype.numpy().name for node in layers] == ["float16", "float32", "float16"]
    assert reduced.share == 1
    assert_same([model(x)], OnnxRuntimeExecutor(reduced.graph).run_arrays([x.numpy()]), 0.05)


def test_a_half_model_and_a_refit():
    model, x = mlp().half(), torch.randn(8, 32).half()
    fast = t2e.convert(model, x, precision="int8+fp16", refittable=True, **QUICK)
    other = mlp().half()
    fast.refit(other)
    assert fast.report.precision == "int8+float16"
    assert_same(other(x), fast(x), 0.15)


def test_a_quantized_graph_keeps_its_pairs():
    model, x = module(lambda self, x: self.layer(x) @ x.T, layer=nn.Linear(32, 32)), torch.randn(8, 32)
    quantized = mixed(model, x, "int8").default().graph.model
    fast = t2e.convert(quantized, x, precision="int8+fp16", **QUICK)
    assert (fast.report.precision, fast.report.reduced_share) == ("float16", None)
    assert_same(model(x), fast(x), 0.15)


@pytest.mark.slow
def test_on_the_command_line(tmp_path):
    model, x = mlp(), torch.randn(8, 32)
    graph = t2e.export_onnx(model, x)
    graph.save(tmp_path / "m.onnx")
    np.savez(tmp_path / "a.npz", **{graph.engine_spec.inputs[0].name: x.numpy()})
    flags = ["--int8", "--fp16", f"--samples={tmp_path / 'a.npz'}", "-o", str(tmp_path / "m.t2e")]
    assert not main(["build", str(tmp_path / "m.onnx"), *flags])
    loaded = t2e.load(tmp_path / "m.t2e")
    assert loaded.report.precision == "int8+float16"
    assert_same(model(x), loaded(x), 0.15)


@pytest.mark.gpu
@BOTH
def test_a_transformer_layer_on_the_gpu(precision, dtype):
    model = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).eval()
    samples = [torch.randn(4, 64, 256) for _ in range(3)]
    fast = t2e.convert(model, samples=samples[:2], precision=precision, fallback="error")
    assert (fast.backend, fast.report.precision, len(fast.report.attempts)) == ("tensorrt", f"{dtype}+float16", 1)
    assert fast.report.reduced_share > 0.9
    assert 2e-3 < relative_error(model(samples[2]).detach(), fast(samples[2])) < 0.05
