"""Triton repositories, checked against Triton's schema, and the Ray Serve example on loopback."""

import asyncio
import json
import runpy
import signal
import socket
import subprocess
import sys
import types
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from google.protobuf import text_format
from torch import nn

import torch2engine as t2e
from torch2engine._cli.main import main

from ..helpers import BATCH, ROOT, assert_same, graph, linear, module

pytestmark = pytest.mark.filterwarnings("ignore:.*Triton images")


@pytest.fixture
def schema():
    return pytest.importorskip("tritonclient.grpc.model_config_pb2")


def config_of(schema, fast, tmp_path):
    folder = t2e.export_triton(fast, tmp_path, overwrite=True)
    return text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())


def tensors(schema, entries):
    return [(each.name, schema.DataType.Name(each.data_type), list(each.dims)) for each in entries]


def test_the_command_writes_a_repository_with_batching_and_profiles(schema, tmp_path, capsys):
    model = module(
        lambda self, ids, unused: {"each": (y := self.table(ids)), "sum": y.sum((1, 2))}, table=nn.Embedding(9, 5)
    )
    profiles = [{"batch": (1, 2, 4), "n": (2, 3, 7)}, {"batch": (5, 8, 16), "n": (2, 3, 7)}]
    axes = {"ids": {0: "batch", 1: "n"}, "unused": {0: "batch"}}
    fast = t2e.convert(model, (torch.randint(9, (2, 3)), torch.ones(2)), dynamic_axes=axes, profiles=profiles)
    fast.save(tmp_path / "words.t2e")
    assert main(["triton", str(tmp_path / "words.t2e"), str(tmp_path / "models")]) == 0
    config = text_format.Parse((tmp_path / "models/words/config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.name, config.platform, config.max_batch_size) == ("words", "tensorrt_plan", 16)
    assert tensors(schema, config.input) == [("ids", "TYPE_INT64", [-1])]
    assert tensors(schema, config.output) == [("output.each", "TYPE_FP32", [-1, 5]), ("output.sum", "TYPE_FP32", [1])]
    assert [each.HasField("reshape") for each in config.output] == [False, True]
    assert (config.HasField("dynamic_batching"), list(config.instance_group[0].profile)) == (True, ["0", "1"])
    assert (tmp_path / "models/words/1/model.plan").read_bytes() == fast.engines[0].plan
    assert main(["triton", str(tmp_path / "words.t2e"), str(tmp_path / "models")]) == 2
    assert "exists already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("forward", "dims"), [(lambda self, x: x - x.mean(0), [-1, 4]), (lambda self, x: x[x[:, 0] > -9], [-1, 4])]
)
def test_rows_that_depend_on_each_other_are_not_batched(schema, tmp_path, forward, dims):
    config = config_of(schema, t2e.convert(module(forward), torch.randn(2, 4), **BATCH), tmp_path)
    assert (config.max_batch_size, config.HasField("dynamic_batching"), list(config.output[0].dims)) == (0, False, dims)


def test_names_stay_text(schema, tmp_path):
    model, name = graph("g (float[2] x) => (float[2] y) { y = Relu(x) }"), 'a" } max_batch_size: 9 # \\'
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    fast = t2e.convert(model)
    with pytest.warns(t2e.ConversionWarning, match="Triton images do not load"):
        config = config_of(schema, fast, tmp_path)
    assert (config.input[0].name, config.max_batch_size) == (name, 0)
    with pytest.raises(t2e.InputError, match="not a plain folder name"):
        t2e.export_triton(fast, tmp_path, name="../up")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x + torch.rand_like(x), "new seed at each call"),
        (lambda self, x: x + 1 if x.sum() > -99 else x, "would not test its assumptions"),
        (lambda self, x: x.double() + 1, "float64, but float32 in the plan"),
        (lambda self, x: x.sum(), "is a scalar"),
    ],
)
def test_what_the_backend_cannot_serve_is_refused(schema, tmp_path, forward, reason):
    fast = t2e.convert(module(forward), torch.randn(2, 4))
    with pytest.raises(t2e.InputError, match=reason):
        t2e.export_triton(fast, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_server_refuses_numbers_that_do_not_fit_and_bad_ids_alone(tmp_path, monkeypatch):
    """The handler alone, with no cluster."""
    requests = pytest.importorskip("starlette.requests")

    def batches_of_one(method):
        async def answer(self, row):
            return (await method(self, [row]))[0]

        answer.set_max_batch_size = lambda size: None
        return answer

    def post(value):
        body = json.dumps({"x": [value]}).encode()
        scope = {"type": "http", "method": "POST", "headers": [(b"content-length", b"%d" % len(body))]}
        request = requests.Request(scope, lambda: asyncio.sleep(0, {"type": "http.request", "body": body}))
        return asyncio.run(server(request))

    serve = types.SimpleNamespace(deployment=lambda **_: lambda cls: cls, batch=lambda **_: batches_of_one)
    monkeypatch.setitem(sys.modules, "ray", types.SimpleNamespace(serve=serve))
    model = module(lambda self, x: self.table[x], table=torch.arange(10.0))
    t2e.convert(model, torch.ones(2, 1, dtype=torch.int32), simplify=False, **BATCH).save(tmp_path / "m.t2e")
    example = runpy.run_path(str(ROOT / "examples/serve.py"))
    server, as_array = example["Model"](str(tmp_path / "m.t2e"), 4), example["as_array"]
    assert json.loads(post(7).body) == [7.0]
    assert [post(value).status_code for value in (2**32 + 7, 2**63 + 7, 2**70, 7.5, 10)] == [400] * 5
    batch = server.run([{"x": as_array([value], "int32")} for value in (1, 10, 2)])
    assert [answer.status_code for answer in batch] == [200, 400, 200]
    assert as_array([255], "uint8").tolist() == [255]
    for numbers, dtype in (([256], "uint8"), ([-1], "uint8"), ([7e4], "float16"), ([2**63], "int64")):
        with pytest.raises(ValueError, match="does not fit"):
            as_array(numbers, dtype)


@pytest.mark.slow
def test_two_replicas_give_each_client_its_own_answer_and_a_bad_request_fails_alone(tmp_path):
    pytest.importorskip("ray.serve")
    model, rows = linear(), torch.randn(120, 4)
    t2e.convert(model, rows[:2], **BATCH).save(tmp_path / "m.t2e")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    bodies = [json.dumps({"x": row.tolist()}) for row in rows]
    bad = {5: '{"x": [1, 2, 3]}', 40: "not JSON", 41: '{"x": ["a", "b", "c", "d"]}', 77: '{"x": [NaN, 0, 0, 0]}'}

    def post(body):
        try:
            response = opener.open(f"http://127.0.0.1:{port}", body.encode(), 60)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, json.load(response), response.headers

    command = [sys.executable, ROOT / "examples/serve.py", tmp_path / "m.t2e", "--port", str(port)]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as server:
        try:
            assert any(line.startswith(b"Serving on") for line in server.stdout), (tmp_path / "log").read_text()[-3000:]
            with ThreadPoolExecutor(24) as pool:
                answers = list(pool.map(post, (bad.get(index, body) for index, body in enumerate(bodies))))
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.communicate(timeout=60)
            finally:
                server.kill()
    assert [index for index, (status, _, _) in enumerate(answers) if status != 200] == list(bad)
    assert "axis 1 is fixed at 4" in answers[5][1]["error"]
    good = [index for index in range(len(rows)) if index not in bad]
    assert_same(model(rows[good]), torch.tensor([answers[index][1] for index in good]))
    assert len({answers[index][2]["x-replica"] for index in good}) == 2
    assert max(int(answers[index][2]["x-batch"]) for index in good) > 1
