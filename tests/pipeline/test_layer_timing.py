"""Where a layer's faster form depends on the GPU, both forms are timed once."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._build.builder.choice import choose_variant
from torch2engine._build.optimizations.catalog import OPTIMIZATIONS
from torch2engine._build.optimizations.convolutions import matmul_before_shifts
from torch2engine._core.graph.analysis import typed
from torch2engine._core.options import Options
from torch2engine._pipeline.layer_timing import LayerTimer, layer_alone
from torch2engine._pipeline.results import Target
from torch2engine._runtime.on_onnxruntime import OnnxRuntimeExecutor
from torch2engine.build import rewriting_for, rewritten

from ..helpers import assert_same


def layer(dilation):
    return nn.Conv2d(1024, 128, 3, padding=dilation, dilation=dilation).eval(), torch.randn(1, 1024, 48, 48)


@pytest.mark.parametrize(
    ("dilation", "timed", "is_used"), [(2, True, True), (2, None, False), (24, False, False), (24, None, True)]
)
def test_a_timing_decides_and_the_shape_does_without_one(dilation, timed, is_used):
    model, x = layer(dilation)
    graph = t2e.export_onnx(model, x, verify=False)
    rewriting = replace(rewriting_for(graph, [[x.numpy()]], Options()), is_faster=lambda rewrite, node: timed)
    graph = rewritten(graph, None, rewriting, [matmul_before_shifts])
    assert ("Conv" not in graph.operators) == is_used


@pytest.mark.no_gpu
def test_both_forms_of_the_layer_alone_build():
    (node,) = typed(t2e.export_onnx(*layer(2), verify=False)).graph
    timer = LayerTimer(Target(None, choose_variant(None)), Options())
    engines, _ = timer.engines(matmul_before_shifts, layer_alone(node))
    assert [engine.graph.operators & {"Conv", "MatMul"} for engine in engines] == [{"Conv"}, {"MatMul"}]
    assert timer.is_faster(matmul_before_shifts, node) is None


@pytest.mark.gpu
def test_another_model_with_the_same_layer_takes_the_winner_from_the_cache(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("torch2engine._pipeline.layer_timing.is_busy", lambda device: False)
    with caplog.at_level(logging.INFO, "torch2engine"):
        models = [layer(24) for _ in range(2)]
        first, second = (t2e.convert(*each, precision="fp16", fallback="error", cache=tmp_path) for each in models)
    assert caplog.text.count("A layer takes") == 1
    (entry,) = tmp_path.glob("*.layer")
    assert not second.report.from_cache
    for fast, (model, x) in zip((first, second), models, strict=True):
        assert ("matmul_before_shifts" in fast.report.rewrites) == (entry.read_text() == "matmul_before_shifts")
        assert_same(model(x), fast(x), 1e-2)


@pytest.mark.no_gpu
def test_a_long_window_in_parts_is_exact_and_builds_alone():
    name, model = "window_in_parts", nn.Conv1d(256, 256, 70, padding=35, groups=8)
    x, timer, built = torch.randn(2, 256, 250), LayerTimer(Target(None, choose_variant(None)), Options()), []

    def is_faster(rewrite, node):
        built.append(timer.engines(rewrite, layer_alone(node))[0])
        return True

    graph = t2e.export_onnx(model.eval(), x, verify=False)
    rewriting = replace(rewriting_for(graph, [[x.numpy()]], Options()), is_faster=is_faster)
    graph = rewritten(graph, None, rewriting, OPTIMIZATIONS)
    assert [[name in engine.graph.rewrites for engine in pair] for pair in built] == [[False, True]]
    assert_same(model(x), list(map(np.array, OnnxRuntimeExecutor(graph).run_arrays([x.numpy()]))), 1e-5)
