"""Shape inference for one call, against what ONNX Runtime computes."""

import numpy as np
import pytest

import torch2engine as t2e
from torch2engine._core.graph.onnx_files import read_onnx
from torch2engine._core.graph.shapes import InferredShapes
from torch2engine._runtime.observation import Shapes, observe_values

from ..cases import architectures, small_models
from ..helpers import graph

CASES = {**architectures.CASES, **small_models.CASES}


@pytest.mark.parametrize("name", ["llama", "timm_vit", "squeeze_dim_if", "score_filter", "size_from_tensor"])
def test_every_shape_is_inferred_and_right(name):
    model, samples = CASES[name]()
    exported = t2e.export_onnx(model, samples=samples, verify=False, simplify=False, exporter="torchscript")
    arrays = [tensor.numpy() for tensor in samples[1]]
    computed = {name: value.shape for name, value in observe_values(exported, arrays).items()}
    inferred = InferredShapes(arrays).infer(exported)
    assert computed and inferred.conflict == ""
    assert {name: inferred.shapes.get(name) for name in computed} == computed


def test_a_size_behind_a_matmul_takes_a_run():
    model = read_onnx(graph("g (float[3,3] x) => (int64[2,?] y) { a = MatMul(x, x)  y = NonZero(a) }"))
    arrays = [np.eye(3, dtype="f")]
    assert "y" not in InferredShapes(arrays).infer(model).shapes
    assert Shapes(model, lambda: [arrays]).of("y") == [(2, 3)]


def test_a_frozen_size_is_a_conflict():
    model = read_onnx(graph("g (float[n] x) => (float[2,2] y) { s = Constant<value_ints=[2,2]>()  y = Reshape(x, s) }"))
    conflicts = [InferredShapes([np.ones(size, "f")]).infer(model).conflict for size in (4, 6)]
    assert conflicts[0] == "" and "Reshape" in conflicts[1]
