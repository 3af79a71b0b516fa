import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._cli.main import main
from torch2engine._cli.shapes import parse_shapes

from ..helpers import graph, python


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graph('g (float[n, 3] "in/a:0") => (float[n, 3] "out:0") { "out:0" = Tanh("in/a:0") }'), "m.onnx")

    def with_json(line):
        status = main([*line.split(), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return with_json


@pytest.mark.parametrize("opset", [11, 13])
def test_a_trtexec_command_line(run, tmp_path, opset):
    axes = {"input": {0: "n", 2: "h", 3: "w"}}
    t2e.export_onnx(nn.Conv2d(3, 2, 3), torch.randn(1, 3, 8, 8), dynamic_axes=axes, opset=opset).save("m.onnx")
    status, data = run(
        "--onnx=m.onnx --workspace=2048 --saveEngine=m.engine --shapes=input:1x3x650x417 --verbose --explicitBatch"
    )
    assert (status, data["written"], data["report"]["profiles"][0]["h"]) == (0, ["m.engine"], [650] * 3)
    status, data = run("inspect m.engine")
    if torch.cuda.is_available():
        assert (status, data["profiles"]) == (0, [{"input": [[1, 3, 650, 417]] * 3}])
    else:
        assert (status, "raw TensorRT plan" in data["message"]) == (5, True)


def test_build_inspect_and_bench(run):
    assert run("build m.onnx -o m.t2e --minShapes=in/a:0:1x3 --optShapes='in/a:0':2x3 --maxShapes=in/a:0:8x3")[0] == 0
    status, data = run("inspect m.t2e")
    assert (status, data["profiles"], data["outputs"][0]["name"]) == (0, [{"n": [1, 2, 8]}], "out:0")
    assert run("inspect m.onnx")[1]["inputs"] == [{"name": "in/a:0", "dtype": "float32", "shape": ["n", 3]}]
    status, data = run("bench m.t2e --shapes=in/a:0:5x3 --calls 5")
    assert (status, data["shapes"], list(data["latency_ms"])) == (0, {"in/a:0": [5, 3]}, ["p50", "p90", "p99"])
    assert run("bench m.t2e --shapes=in/a:0:9x3")[0] == 2


def test_precision_flags_and_samples(run, tmp_path):
    t2e.export_onnx(nn.Linear(8, 8), torch.randn(2, 8)).save("m.onnx")
    assert run("--onnx=m.onnx --saveEngine=m.engine --fp16")[1]["report"]["precision"] == "float16"
    status, data = run("build m.onnx --int8")
    assert (status, "--samples" in data["message"]) == (2, True)
    np.savez("one.npz", input=np.ones((2, 8), "f"))
    assert run("build m.onnx --precision=int8 --samples one.npz")[1]["report"]["precision"] == "int8"
    status, data = run("build m.onnx --int8 --samples m.onnx")
    assert (status, "not an .npz file" in data["message"]) == (3, True)


def test_check(run):
    status, data = run("check m.onnx")
    assert (status, data["blockers"]) == (0, [])
    onnx.save(graph("g (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }"), "bad.onnx")
    status, data = run("check bad.onnx")
    assert (status, [blocker["operator"] for blocker in data["blockers"]]) == (1, ["Det"])


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("build m.onnx", 2, "--shapes"),
        ("build m.onnx --shapes=x:1x3", 2, "in/a:0"),
        ("build m.onnx --shapes=1x3", 2, "name:1x3"),
        ("build m.onnx -o m.onnx", 2, "different files"),
        ("build m.onnx -o no/m.t2e", 2, "does not exist"),
        ("inspect missing.onnx", 3, "Cannot read"),
    ],
)
def test_errors_and_exit_codes(run, line, status, message):
    got, data = run(line)
    assert (got, data["ok"], message in data["message"]) == (status, False, True)


def test_doctor(run):
    status, data = run("doctor")
    assert (status, data["libraries"]["torch"], len(data["gpus"])) == (0, torch.__version__, torch.cuda.device_count())


def test_help_has_examples():
    assert "torch2engine build model.onnx -o model.t2e" in python("-m", "torch2engine", "--help").stdout


@pytest.mark.parametrize("text", ["x:2X4,y:3", " x : 2 x 4, y: 3, ", "x:2\N{MULTIPLICATION SIGN}4,y:3", "x:2*4,y:3"])
def test_shapes_as_people_type_them(text):
    assert parse_shapes("--shapes", text) == {"x": (2, 4), "y": (3,)}


def test_a_tilde_that_the_shell_has_left_is_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    status, data = run("--onnx=~/m.onnx --saveEngine=~/m.engine --output=~/m.t2e --shapes=in/a:0:2x3")
    assert (status, data["written"]) == (0, [str(tmp_path / "m.t2e"), str(tmp_path / "m.engine")])
    assert run("inspect ~/m.t2e")[1]["kind"] == "t2e"


@pytest.mark.parametrize("folder", [".", "..", "/", "~"])
def test_a_folder_in_place_of_a_file_is_refused(run, folder):
    status, data = run(f"build {folder}")
    assert (status, "Is a directory" in data["message"]) == (3, True)


def test_shapes_with_odd_names():
    assert parse_shapes("--shapes", "a:0:1x3,'b,c':2,d/e:scalar") == {"a:0": (1, 3), "b,c": (2,), "d/e": ()}
