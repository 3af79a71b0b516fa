"""ONNX as other tools leave it: quantized, fused, or with plugins' nodes."""

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from onnx import helper, numpy_helper

import torch2engine as t2e
from tests.helpers import QUICK, assert_same

RANDOM = np.random.default_rng(0)
BUILDS = pytest.mark.parametrize("options", [QUICK, pytest.param({}, marks=pytest.mark.slow)], ids=["quick", "built"])


def f(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def u8(*shape):
    return RANDOM.integers(0, 256, shape).astype(np.uint8)


def i8(*shape):
    return RANDOM.integers(-60, 60, shape).astype(np.int8)


def i32(*values):
    return np.array(values, np.int32)


def scale(*shape):
    return np.asarray(RANDOM.uniform(0.02, 0.04, shape), np.float32)


class Input:
    def __init__(self, array):
        self.array = array


def single(operator, operands, results="float32", opset=17, **attributes):
    """A model of one node, and its feeds. Operands are constants unless they are an `Input`."""
    domain, _, name = operator.rpartition("::")
    names = ["" if each is None else f"in{index}" for index, each in enumerate(operands)]
    feeds = {n: each.array for n, each in zip(names, operands, strict=True) if isinstance(each, Input)}
    constants = [numpy_helper.from_array(a, n) for n, a in zip(names, operands, strict=True) if n and n not in feeds]

    def declared(name, dtype, shape=None):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    outputs = [declared(f"out{index}", dtype) for index, dtype in enumerate(results.split())]
    node = helper.make_node(name, names, [each.name for each in outputs], domain=domain, **attributes)
    graph = helper.make_graph(
        [node], "g", [declared(n, a.dtype, a.shape) for n, a in feeds.items()], outputs, constants
    )
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 1)] if domain else [])]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def ms(operator, *args, **kwargs):
    return single(f"com.microsoft::{operator}", *args, **kwargs)


def coded(*shape):
    return [Input(u8(*shape)), scale(), u8()]


TOKENS, THREE = Input(f(2, 5, 8)), "float32 float32 float32"
MASK = Input(i32([1, 1, 1, 0, 0], [0, 1, 1, 1, 1]))
PROJECTION = [TOKENS, f(8, 24), f(24)]
CASES = {
    "per axis": single("DequantizeLinear", [Input(u8(2, 3, 4)), scale(3), u8(3)]),
    "blocks": single("DequantizeLinear", [Input(u8(2, 6)), scale(2, 3), u8(2, 3)], opset=21, block_size=2),
    "signed with a zero point": single("QuantizeLinear", [Input(f(3, 9) * 3), scale(), np.int8(-7)], "int8"),
    "dynamic": single("DynamicQuantizeLinear", [TOKENS], "uint8 float32 uint8"),
    "long exact product": single("MatMulInteger", [Input(u8(2, 2000) | 128), u8(2000, 3) | 128], "int32"),
    "integer conv": single("ConvInteger", [Input(u8(1, 2, 5, 5)), u8(3, 2, 3, 3), u8(), u8()], "int32", pads=[1] * 4),
    "conv per channel": single(
        "QLinearConv",
        [*coded(1, 2, 5, 5), i8(3, 2, 3, 3), scale(3), np.zeros(3, np.int8), scale() * 9, u8(), i32(5, -900, 70)],
        "uint8",
    ),
    "norm with statistics": single("LayerNormalization", [TOKENS, f(8), f(8)], THREE, epsilon=0.1),
    "capped attention": single("Attention", [Input(f(1, 2, 3, 4)) for _ in range(3)], opset=23, softcap=0.5),
    "pooling of bytes": single("MaxPool", [Input(u8(1, 2, 4, 4))], "uint8", kernel_shape=[2, 2]),
    "add": ms("QLinearAdd", [*coded(3, 4), *coded(3, 4), scale() * 2, u8()], "uint8"),
    "concat": ms("QLinearConcat", [scale(), u8(), *coded(3, 4), *coded(3, 2)], "uint8", axis=1),
    "mean": ms("QLinearGlobalAveragePool", [*coded(1, 3, 3, 3), scale(), u8()], "uint8"),
    "gemm": ms("QGemm", [*coded(3, 4), i8(2, 4), scale(2), np.zeros(2, np.int8), i32(9, -40)], transB=1),
    "dynamic matmul": ms("DynamicQuantizeMatMul", [TOKENS, i8(8, 3), scale(3), None, f(3)]),
    "four bits": ms("MatMulNBits", [Input(f(3, 40)), u8(4, 3, 8), scale(12), u8(8)], K=40, N=4, bits=4, block_size=16),
    "causal": ms("Attention", [*PROJECTION, MASK], num_heads=2, unidirectional=1, opset=12),
    "ends and starts": ms("Attention", [*PROJECTION, Input(i32(5, 4, 1, 2))], num_heads=2, scale=0.3),
    "past": ms("Attention", [*PROJECTION, None, Input(f(2, 2, 2, 3, 4))], THREE[8:], num_heads=2, unidirectional=1),
    "narrow values": ms("Attention", [TOKENS, f(8, 20), f(20)], num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
    "multi-head": ms("MultiHeadAttention", [TOKENS] * 3 + [f(24), MASK, Input(f(1, 2, 5, 5))], num_heads=2),
    "multi-head past": ms(
        "MultiHeadAttention",
        [TOKENS] * 3 + [None] * 3 + [Input(f(2, 2, 3, 4)), Input(f(2, 2, 3, 4))],
        THREE,
        num_heads=2,
        unidirectional=1,
    ),
    "rotary": ms("RotaryEmbedding", [TOKENS, np.array([2]), f(9, 2), f(9, 2)], interleaved=1),
    "partly rotary": ms(
        "RotaryEmbedding",
        [TOKENS, np.arange(10).reshape(2, 5), f(10, 1), f(10, 1)],
        num_heads=2,
        rotary_embedding_dim=2,
    ),
    "embedding": ms("EmbedLayerNormalization", [MASK, None, f(2, 8), f(7, 8), None, f(8), f(8), MASK], "float32 int32"),
    "skip norm": ms("SkipLayerNormalization", [TOKENS, TOKENS, f(8), f(8), f(8)], opset=12),
    "skip rms norm": ms("SkipSimplifiedLayerNormalization", [TOKENS, TOKENS, f(8)], epsilon=1e-5),
    "early layer norm": single("LayerNormalization", [TOKENS, f(8), f(8)], opset=12),
    "gelu": ms("BiasGelu", [TOKENS, f(8)]),
    "fast gelu": ms("FastGelu", [TOKENS, f(8)]),
    "quick gelu": ms("QuickGelu", [TOKENS]),
    "fused conv": ms(
        "FusedConv", [Input(f(1, 2, 5, 5)), f(3, 2, 3, 3)], activation="HardSigmoid", activation_params=[0.1, 0.4]
    ),
    "fused gemm": ms("FusedGemm", [Input(f(3, 4)), f(4, 2), f(2)], activation="LeakyRelu", activation_alpha=0.2),
    "fused matmul": ms("FusedMatMul", [TOKENS, TOKENS], alpha=0.5, transB=1),
    "quantized attention": ms(
        "QAttention", [Input(u8(2, 5, 8)), i8(8, 24), f(24), scale(), scale(24) / 9, MASK, u8()], num_heads=2
    ),
}


@BUILDS
@pytest.mark.parametrize("case", CASES)
def test_same_as_onnx_runtime(case, options):
    model, feeds = CASES[case]
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    fast = t2e.convert(model, feeds, verify=False, precision="fp32", **options)
    assert any(name.startswith(("expanded_", "quantized_", "narrow_", "function_")) for name in fast.report.rewrites)
    assert_same(expected, fast(**feeds))


@BUILDS
@pytest.mark.parametrize("scales", [(2,), (2, 16)])
def test_a_dynamically_quantized_lstm_is_within_its_rounding(scales, options):
    scaling = [scale(*scales) / 4, np.zeros(scales, np.int8)] * 2
    operands = [TOKENS, i8(2, 8, 16), i8(2, 4, 16), f(2, 32), *[None] * 4, *scaling]
    model, feeds = ms("DynamicQuantizeLSTM", operands, THREE, hidden_size=4, direction="bidirectional")
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert_same(expected, t2e.convert(model, feeds, **options)(**feeds), 1e-2)


def test_symmetric_int8_stays_quantized():
    model, feeds = single("DequantizeLinear", [Input(i8(2, 3)), scale(), np.int8(0)])
    assert "quantized_in_float" not in t2e.convert(model, feeds, **QUICK).report.rewrites


def test_a_form_without_an_expansion_is_named():
    model, _ = ms("QLinearGlobalAveragePool", [*coded(1, 3, 3, 3), scale(), u8()], "uint8", channels_last=1)
    with pytest.warns(t2e.ConversionWarning, match="channels_last=1"), pytest.raises(t2e.BuildError):
        t2e.build_engine(model)


@BUILDS
@pytest.mark.parametrize("form", ["plain", "agnostic", "boxes for each class", "logits and centres"])
def test_efficient_nms(form, options):
    corners = torch.rand(2, 30, 3 if form == "boxes for each class" else 1, 2) * 30
    boxes, scores = torch.cat([corners, corners + 15 + 10 * torch.rand_like(corners)], -1), torch.rand(2, 30, 3)
    scores[1] *= 0.65
    attributes = {"score_threshold": 0.6, "iou_threshold": 0.45, "max_output_boxes": 12, "background_class": -1}
    attributes["class_agnostic"], given = int(form == "agnostic"), [boxes.squeeze(2), scores]
    if form == "logits and centres":
        attributes |= {"box_coding": 1, "score_activation": 1, "background_class": 0}
        given = [torchvision.ops.box_convert(given[0], "xyxy", "cxcywh"), scores.logit()]
        scores = scores * torch.tensor([0, 1, 1])
    operands = [Input(each.numpy()) for each in given]
    model, feeds = single("TRT::EfficientNMS_TRT", operands, "int32 float32 float32 int32", 11, **attributes)
    results = t2e.convert(model, feeds, **options)(**feeds)
    for image in range(2):
        row, label = (scores[image] >= 0.6).nonzero(as_tuple=True)
        found = boxes.expand(2, 30, 3, 4)[image, row, label], scores[image, row, label], label.int()
        kept = torchvision.ops.batched_nms(*found[:2], label * (form != "agnostic"), 0.45)[:12]
        padded = [torch.cat([each[kept], each.new_zeros(12 - len(kept), *each.shape[1:])]) for each in found]
        assert_same([torch.tensor([len(kept)]).int(), *padded], [each[image] for each in results])


@BUILDS
def test_mmcv_operators(options):
    x, offsets, kernel, grid = f(2, 4, 6, 6), f(2, 36, 3, 3), f(2, 2, 3, 3), f(2, 3, 3, 2)
    regions, t = np.array([[1, 0.5, 1, 7, 9], [0, 2, 2, 5, 4]], np.float32), torch.from_numpy
    deform = {"stride": [2, 2], "padding": [1, 1], "groups": 2, "deform_groups": 2}
    pool = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": 2, "aligned": 1}
    cases = [
        (
            single("mmcv::MMCVDeformConv2d", [Input(x), Input(offsets), kernel], opset=11, **deform),
            torchvision.ops.deform_conv2d(t(x), t(offsets), t(kernel), stride=2, padding=1),
        ),
        (
            single("mmcv::MMCVRoiAlign", [Input(x), Input(regions)], opset=11, **pool),
            torchvision.ops.roi_align(t(x), t(regions), (2, 3), 0.5, 2, aligned=True),
        ),
        (
            single("mmdeploy::grid_sampler", [Input(x), Input(grid)], opset=11, padding_mode=1),
            torch.nn.functional.grid_sample(t(x), t(grid), padding_mode="border", align_corners=False),
        ),
    ]
    for (model, feeds), expected in cases:
        assert_same(expected, t2e.convert(model, feeds, precision="fp32", **options)(**feeds))


def test_an_opset_before_9_is_raised():
    model, feeds = single("Relu", [TOKENS], opset=6)
    fast = t2e.convert(model, feeds, **QUICK)
    assert fast.report.opset == 9
    assert_same(TOKENS.array.clip(0), fast(**feeds))


def test_a_float_remainder_with_the_sign_of_the_divisor():
    x, y = f(40) * 5, f(40)
    model, feeds = single("Mod", [Input(x), Input(y)], opset=28)
    assert_same(np.mod(x, y), t2e.convert(model, feeds, verify=False, **QUICK)(**feeds))
