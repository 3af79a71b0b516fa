"""What Triton's TensorRT backend needs beyond the tensors: bounds, shape tensors, memory and versions."""

from dataclasses import replace

import pytest
import torch
import torchvision
from google.protobuf import text_format

import torch2engine as t2e
from torch2engine._core.graph.onnx_files import read_onnx
from torch2engine._pipeline import stages

from ..helpers import boxes, graph, module

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
pytestmark = pytest.mark.filterwarnings("ignore:.*Triton images")


def exported(model, tmp_path):
    text = (t2e.export_triton(model, tmp_path, overwrite=True) / "config.pbtxt").read_text(encoding="utf-8")
    return text, text_format.Parse(text, schema.ModelConfig())


def edited(fast, graph=None, **info):
    """Stands for the module, with other facts about its build or with another graph."""
    part = fast._program.parts[0]
    part = replace(part, graph=graph or part.graph, engine=replace(part.engine, info=replace(part.engine.info, **info)))
    return type("Edited", (), {"_program": replace(fast._program, parts=[part])})()


@pytest.fixture(scope="module")
def sizes():
    text = """g (float[n] x) => (float[n] y, int64[1] size, int32[1] narrow)
        { y = Relu(x)  size = Shape(x)  narrow = Cast<to = 6>(size) }"""
    return t2e.convert(graph(text), profiles=[{"n": (1, 2, 4)}, {"n": (5, 8, 8)}])


def test_a_detector_exports_with_an_output_that_reports_its_bounds(tmp_path, monkeypatch):
    def forward(self, x, found, scores):
        good = scores > 0.3
        kept = found[good][torchvision.ops.nms(found[good], scores[good], 0.5)]
        return kept, torchvision.ops.roi_align(x, [kept], 2, 0.25, 2)

    monkeypatch.setattr(stages, "optimizations_for", lambda *_: [])  # Standard TensorRT gets none.
    fast = t2e.convert(module(forward), (torch.randn(1, 2, 9, 9), boxes(12), torch.rand(12)), fallback="error")
    with pytest.warns(t2e.ConversionWarning, match="value of t2e.data_check.* is 0.*1: NonMaxSuppression"):
        text, config = exported(fast, tmp_path)
    in_plan = [value.name for value in fast.engines[0].unguarded.graph.skeleton.graph.output]
    assert [each.name for each in config.output] == in_plan
    assert [list(each.dims) for each in config.output] == [[-1, 4], [-1, 2, 2, 2], [1]]
    assert (config.max_batch_size, "# Clients must test" in text) == (0, True)


def test_outputs_that_are_shape_tensors_are_marked_or_refused(sizes, tmp_path):
    _, config = exported(edited(sizes, shape_outputs=("size",)), tmp_path)
    assert ([each.is_shape_tensor for each in config.output], config.max_batch_size) == ([False, True, False], 0)
    with pytest.raises(t2e.InputError, match="'narrow' is a shape tensor of type int32"):
        exported(edited(sizes, shape_outputs=("narrow",)), tmp_path)


def test_each_of_several_profiles_takes_only_its_own_memory(sizes, tmp_path):
    _, config = exported(edited(sizes, shape_outputs=()), tmp_path)
    assert config.parameters["execution_context_allocation_strategy"].string_value == "ON_PROFILE_CHANGE"


def test_the_config_says_what_the_server_needs_in_a_comment(sizes, tmp_path):
    text, config = exported(edited(sizes, shape_outputs=(), gpu="Card\nmax_batch_size: 9"), tmp_path)
    assert text.startswith(f"# Built with {sizes.engines[0].built_with} on Card max_batch_size: 9. The server needs")
    assert config.max_batch_size == 0


def test_a_graph_with_plugins_is_refused(sizes, tmp_path):
    with_plugin = read_onnx(graph("g (float[4] x) => (float[4] y) { y = acme.Fancy(x) }"))
    with pytest.raises(t2e.InputError, match=r"plugins \['Fancy'\].*--backend-config"):
        exported(edited(sizes, with_plugin), tmp_path)
