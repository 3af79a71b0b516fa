"""ONNX's operator for updating a key-value cache."""

import numpy as np
import pytest
import torch

import torch2engine as t2e
from torch2engine._build.builder.choice import choose_variant
from torch2engine._core.gpu import tensorrt

from .test_other_tools import BUILDS, Input, single


def cache_update(shape, axis, starts, dtype="float32", **attributes):
    cache = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    update = -1 - cache.take(range(2), axis)
    operands = [Input(cache), Input(update), *([] if starts is None else [Input(np.array(starts))])]
    expected = cache.copy()
    for row, start in enumerate(starts or [0] * len(cache)):
        expected.swapaxes(1, axis)[row, np.arange(start, start + 2) % shape[axis]] = update.swapaxes(1, axis)[row]
    return *single("TensorScatter", operands, dtype, opset=24, axis=axis, **attributes), expected


@BUILDS
@pytest.mark.parametrize(
    "case",
    [
        cache_update((2, 3, 5, 4), -2, [3, 0], "float16"),
        cache_update((2, 5, 4), 1, None, "int32"),
        cache_update((2, 3, 5), 2, [4, 11], mode="circular"),
    ],
)
def test_the_result_is_a_new_cache(case, options):
    model, feeds, expected = case
    fast = t2e.convert(model, feeds, **options)
    tensors = {name: torch.tensor(array, device=fast.device) for name, array in feeds.items()}
    for _ in range(3):
        assert fast(**tensors).tolist() == expected.tolist()
    assert tensors["in0"].tolist() == feeds["in0"].tolist()


@BUILDS
def test_a_write_past_the_end_is_refused(options):
    model, feeds, _ = cache_update((2, 3, 5, 4), 2, [3, 0])
    fast = t2e.convert(model, feeds, **options)
    with pytest.raises(t2e.InputError, match="writes outside its cache"):
        fast(**{**feeds, "in2": np.array([0, 4])})
        fast.synchronize()


@pytest.mark.gpu
def test_a_raw_plan_that_writes_over_its_input(tmp_path):
    model, feeds, expected = cache_update((2, 3, 5, 8), -2, [3, 0], "float16")
    trt = choose_variant(0).load()
    builder = trt.Builder(logger := trt.Logger(trt.ILogger.ERROR))
    parser = trt.OnnxParser(network := tensorrt.create_network(trt, builder), logger)
    assert parser.parse(model.SerializeToString())
    (tmp_path / "m.plan").write_bytes(builder.build_serialized_network(network, builder.create_builder_config()))
    fast = t2e.load(tmp_path / "m.plan")
    assert list(fast._executors[0]._loaded.aliases) == ["in0"]
    for scale in range(1, 6):  # Directly, and then as a CUDA graph.
        tensors = {name: torch.tensor(array).cuda() * (1 if name == "in2" else scale) for name, array in feeds.items()}
        assert fast(**tensors).tolist() == (expected * scale).tolist()
        assert tensors["in0"].tolist() == (feeds["in0"] * scale).tolist()
