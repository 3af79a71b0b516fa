"""ONNX files from any framework, and the failures known from TensorRT's issue trackers."""

import numpy as np
import onnx
import pytest
import torch

import torch2engine as t2e

from ..cases import onnx_graphs
from ..helpers import assert_graph_converts, assert_same, graph, linear, run_onnx


@pytest.mark.parametrize("name", onnx_graphs.CASES)
def test_known_failures_are_cured(name):
    model, feeds = onnx_graphs.CASES[name]()
    assert_graph_converts(model, *feeds)


def test_a_squeeze_whose_branch_changes_is_refused():
    model, feeds = onnx_graphs.squeeze_if_ranks()
    fast = t2e.convert(model, feeds[0], profiles={"c": (1, 1, 3)}, verify=False)
    with pytest.raises(t2e.InputError, match="c == 1"):
        fast(np.zeros((2, 3, 4), np.float32))


def test_a_squeeze_without_axes():
    model = graph("g (float[a, b, 3] x) => (float[b, 3] y) { y = Squeeze(x) }", 13)
    assert_graph_converts(model, *onnx_graphs.floats((1, 2, 3), (1, 5, 3)), rewrite="squeeze_without_axes")


@pytest.mark.parametrize("trips", [None, 2**31 - 1])
def test_a_loop_that_reaches_its_bound_is_an_error_and_one_that_ends_on_it_is_not(trips):
    model, feeds = onnx_graphs.decoder_loop(trips, steps=(3, 12))
    fast = assert_graph_converts(model, *feeds, max_loop_steps=12)
    with pytest.raises(t2e.InputError, match="max_loop_steps=12"):
        fast(feeds[0]["x"], np.array(13, np.float32))
    assert fast(feeds[0])[1].shape[0] == 3


def test_a_loop_stops_at_its_own_trip_count():
    model, feeds = onnx_graphs.decoder_loop(6, steps=(3, 50))
    assert_graph_converts(model, *feeds)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("int32", np.int32), ("int64", np.int64), ("float", np.float32), ("bool", bool)]
)
def test_pad_of_a_vector(kind, dtype):
    model = graph(f"g ({kind}[n] x) => ({kind}[m] y) <int64[2] p = {{2, 1}}> {{ y = Pad(x, p) }}", 13)
    assert_graph_converts(model, *({"x": np.arange(n).astype(dtype)} for n in (3, 5)))


def test_an_old_graph_with_initializers_among_its_inputs():
    model = graph(
        "g (float[n, 2] x, float[2] w) => (float[n, 3] y) <float[2] w = {2, 3}> "
        "{ a = Mul(x, w)  y = Pad<pads=[0, 1, 0, 0]>(a) }",
        9,
    )
    model.ir_version = 3
    fast = assert_graph_converts(model, *onnx_graphs.floats((2, 2), (4, 2)))
    assert (fast.report.opset, fast.report.inputs) == (9, ["x: float32[n, 2]"])


def test_an_old_graph_is_upgraded_for_a_rewrite_unless_the_opset_is_chosen():
    model = graph("g (float[n] x) => (int64[1, k] y) { y = NonZero(x) }", 9)
    feed = {"x": np.array([0, 1, 0, 2], np.float32)}
    assert_graph_converts(model, feed, backend="auto")
    with pytest.raises(t2e.BuildError, match="opset 9 lacks"):
        t2e.convert(model, feed, opset=9, backend="onnxruntime")


def test_no_example_is_needed_where_profiles_give_the_shapes():
    model = graph("g (float[?, 3] x) => (float[?, 3] y) { y = Tanh(x) }")
    fast = t2e.convert(model, profiles={"x": ((1, 3), (2, 3), (4, 3))})
    feed = onnx_graphs.floats((3, 3))[0]
    assert_same(run_onnx(model, feed), fast(feed))
    with pytest.raises(t2e.InputError, match="fixes axis 1"):
        t2e.convert(model, profiles={"x": ((1, 5),) * 3})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:150]), "cut short"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
            "git lfs pull",
        ),
        (lambda path: path.write_text("<!DOCTYPE html><html>"), "web page"),
        (lambda path: torch.save(linear().state_dict(), path), "PyTorch checkpoint"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "PyTorch checkpoint"),
        (lambda path: path.with_name("weights.bin").unlink(), "'weights.bin', which is missing"),
        (lambda path: path.with_name("weights.bin").write_bytes(b"1"), "'weights.bin', which is cut short"),
        (lambda path: path.unlink(), "Cannot read"),
    ],
)
def test_files_that_are_not_what_they_should_be(tmp_path, damage, message):
    path = tmp_path / "model.onnx"
    model = t2e.export_onnx(linear(), torch.zeros(1, 4), verify=False, simplify=False).model
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    damage(path)
    with pytest.raises(t2e.LoadError, match=message):
        t2e.convert(path)


def test_networks_always_have_an_explicit_batch():
    """An implicit-batch network would refuse every ONNX model, and could not reduce over axis 0."""
    model = graph("g (float[n, 3] x) => (float[3] y) { y = ReduceMax<axes=[0], keepdims=0>(x) }", 11)
    assert_graph_converts(model, *onnx_graphs.floats((2, 3), (5, 3)))


def test_a_model_of_classical_operators_alone_is_refused_by_their_domain():
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    body = onnx.helper.make_graph([onnx.helper.make_node("Binarizer", "x", "y", domain="ai.onnx.ml")], "g", [x], [y])
    with pytest.raises(t2e.LoadError, match="only operators of 'ai.onnx.ml'"):
        t2e.convert(onnx.helper.make_model(body, opset_imports=[onnx.helper.make_opsetid("ai.onnx.ml", 1)]))
