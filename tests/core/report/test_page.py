"""What a report's page holds. `test_browser.py` has how it behaves."""

import copy
import dataclasses
import gc
import html
import json
import pickle
import re
import weakref

import onnx
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._cli.main import main
from torch2engine._core.report.snapshot import Timer

from ...helpers import DEVICE, ROOT, graph, module, python
from .conftest import OPTIONS, Gate, Net, converted


def words_of(page, name):
    inner = re.search(rf'<(\w+) id="{name}".*?>(.*?)</\1>', page, re.DOTALL)[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</t[dh]>", " ", inner))).split())


def pictures_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def at(item, *names):
    for name in names:
        item = next(child for child in item["children"] if child["name"] == name)
    return item


def walk(item):
    return [item, *(each for child in item.get("children", ()) for each in walk(child))]


def size(item, measure):
    return sum(each.get("sizes", {}).get(measure, 0) for each in walk(item))


def root_of(report):
    return pictures_of(report.to_html())[0]["root"]


def test_a_whole_conversion(whole):
    page, report = whole.report.to_html(), whole.report
    assert re.match(
        r"The whole model .* in float16\. .* against PyTorch is .*, with 1e-2 allowed", words_of(page, "verdict")
    )
    root = pictures_of(page)[0]["root"]
    assert (size(at(root, "body"), "flops"), size(at(root, "head"), "flops")) == (2 * 384, 2 * 64)
    assert {each["colour"] for each in walk(root) if each.get("sizes", {}).get("flops")} == {"fp16"}
    assert (at(root, "head")["kind"], dict(at(root, "head")["facts"])["Inputs"]) == ("Head", ["float16[2, 8]"])
    assert "IsNaN" in {each["name"] for each in at(root, "(guards)")["children"]}
    rewritten = [each for each in walk(root) if "stable_log_softmax (LogSoftmax)" in str(each.get("facts"))]
    assert rewritten and all(each in at(root, "head")["children"] for each in rewritten)
    assert rewritten[0]["code"] == "return self.layer(x).log_softmax(-1)"
    assert str(ROOT) not in page
    for words in ("x x float32 [batch, 16]", "scale fixed at 2.0", "output.scores float32 [2, 4]", "batch 1 2 8"):
        assert words in words_of(page, "interface")
    assert report.tolerances["output.scores"] == 1e-2 and "1e-2 ✓ within" in words_of(page, "accuracy")
    assert "Exporting" in words_of(page, "stages") and "✓ passed torchscript" in words_of(page, "attempts")


def test_each_output_is_shown_against_its_own_tolerance(whole):
    errors, tolerances = {"a": 2e-3, "b": 5e-3}, {"a": 1e-3, "b": 1e-2}
    page = dataclasses.replace(whole.report, errors=errors, tolerances=tolerances).to_html()
    assert "a 2e-3 1e-3 ! above, see the notes b 5e-3 1e-2 ✓ within" in words_of(page, "accuracy")
    assert "is 2e-3, with 1e-3 allowed" in words_of(page, "verdict")


@pytest.mark.parametrize(
    ("changes", "verdict", "step"),
    [
        ({"speedup": 4.0}, "4.00 times as fast as PyTorch", 'save("model.t2e")'),
        ({"speedup": 0.5}, "takes 2.00 times as long as PyTorch", "slow layers"),
        ({"verified_on": None, "errors": {}}, "were not verified", "verify=True"),
        ({"precision": "float32", "reduced_share": None}, "in float32", 'precision="fp16"'),
    ],
)
def test_the_verdict_and_the_next_step(whole, changes, verdict, step):
    page = dataclasses.replace(whole.report, **{"verified_on": "a GPU", "speedup": None, **changes}).to_html()
    assert verdict in words_of(page, "verdict") and step in words_of(page, "next")


def test_a_partial_conversion_and_its_file(partial, tmp_path):
    partial.save(tmp_path / "m.t2e")
    assert main(["inspect", str(tmp_path / "m.t2e"), "--html", str(tmp_path / "m.html")]) == 0
    live, saved = partial.report.to_html(), (tmp_path / "m.html").read_text(encoding="utf-8")
    for page in (live, saved):
        assert re.match(r"78% of the model's work .* gate stays in PyTorch", words_of(page, "verdict"))
        assert re.search(r"gate too.* conftest.py:\d+.*register_decomposition", words_of(page, "next"))
        root = pictures_of(page)[0]["root"]
        shares = {child["name"]: size(child, "share") * 576 for child in root["children"]}
        assert shares == pytest.approx({"body": 384, "gate": 128, "head": 64})
        assert at(root, "gate")["colour"] == "pytorch" and "bessel_j0" in at(root, "gate")["problems"][0]["reason"]
        assert "stable_log_softmax" in str(at(root, "head"))
    assert "bessel_j0(x @ self.weight)" in live and "self.weight" not in saved


def test_a_blocker_beside_all_of_the_flops():
    model = module(lambda self, x: torch.special.bessel_j0(self.layer(x)), layer=nn.Linear(8, 8))
    report = converted(nn.Sequential(model).eval(), torch.randn(2, 8)).report
    assert re.match(r"Every matmul .* code in 0 stays in PyTorch", words_of(report.to_html(), "verdict"))
    own = at(root_of(report), "0", "(own code)")
    assert own["colour"] == "pytorch" and "bessel_j0" in own["problems"][0]["reason"]


def test_layers_of_a_sequential_that_share_an_engine():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Gate(), nn.Linear(8, 8)).eval()
    root = root_of(converted(model, torch.randn(2, 8)).report)
    assert {each["name"]: size(each, "share") for each in root["children"]} == {"[0:2]": 0.5, "2": 0.25, "3": 0.25}
    assert [each["kind"] for each in at(root, "[0:2]")["children"]] == ["Linear", "Linear"]


def test_a_failed_conversion(failed):
    report = pickle.loads(pickle.dumps(failed)).report
    page = report.to_html()
    assert re.search(r"because of aten::special_bessel_j0 in gate at conftest.py:\d+", words_of(page, "verdict"))
    root = pictures_of(page)[0]["root"]
    assert size(root, "parameters") == sum(each.numel() for each in Net(Gate).parameters())
    assert at(root, "gate", "aten::special_bessel_j0")["problems"][0]["remedy"] == failed.blockers[0].remedy
    assert "✕ failed torchscript" in words_of(page, "attempts")
    assert report.to_dict()["blockers"][0]["submodule"] == "gate" and "1. torchscript" in str(report)


def test_an_error_from_outside_a_conversion():
    with pytest.raises(t2e.LoadError) as caught:
        t2e.load("nowhere.t2e")
    assert "Cannot read nowhere.t2e" in words_of(caught.value.report.to_html(), "message")


def test_an_onnx_graph_that_tensorrt_refuses():
    model = graph("g (float[2, 3] x) => (float[2, 3] y) { a = Relu(x) y = acme.Odd(a) }")
    for node, name in zip(model.graph.node, ("/stem/Relu", "/blocks/blocks.0/Odd"), strict=True):
        node.name = name
    with pytest.raises(t2e.BuildError) as caught:
        t2e.convert(model, verify=False, simplify=False)
    root = root_of(caught.value.report)
    assert (at(root, "stem", "Relu")["colour"], at(root, "blocks", "0", "Odd")["colour"]) == ("unconverted", "blocker")


def test_a_file_cannot_put_this_machines_files_on_the_page():
    model = graph("g (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }")
    model.graph.node[0].doc_string = f"submodule 'a' at {__file__}:1"
    node = at(root_of(converted(model, exporter="auto").report), "a", "Relu")
    assert node["location"] == "test_page.py:1" and "code" not in node


def test_each_kind_of_call_has_its_picture():
    model = module(lambda self, x, y=None: self.a(x) if y is None else self.b(y), a=nn.Linear(4, 2), b=nn.Linear(4, 3))
    x = torch.randn(2, 4)
    page = converted(model, samples=[x, (x, x)]).report.to_html()
    assert [size(each["root"], "flops") for each in pictures_of(page)] == [32, 48]
    assert "Call 2 of 2: (x=tensor, y=tensor)" in words_of(page, "engines")


def test_a_program(tmp_path):
    model, x = Net(Gate).to(DEVICE), torch.randn(2, 16, device=DEVICE)
    with torch.no_grad():
        engines = t2e.accelerate(model, lambda: model(x), **OPTIONS)
        model.body(x[None])
    report = engines.report
    report.save(tmp_path / "p.html")
    page = (tmp_path / "p.html").read_text(encoding="utf-8")
    root = pictures_of(page)[0]["root"]
    assert size(at(root, "body"), "before") == pytest.approx(report.parts[0].share_before)
    assert size(at(root, "body"), "flops") == 2 * 384 and "bessel_j0" in words_of(page, "problems")
    assert "missed an engine" in words_of(page, "parts") and "the same as before" in words_of(page, "verdict")


def test_a_program_of_which_nothing_converts():
    model, x = nn.Sequential(Gate()).eval(), torch.randn(2, 8)
    with torch.no_grad(), pytest.raises(t2e.ExportError) as caught:
        t2e.accelerate(model, lambda: model(x), **OPTIONS)
    assert "bessel_j0" in at(root_of(caught.value.report), "0")["problems"][0]["reason"]


def test_files_of_each_format_without_torch(tmp_path):
    onnx.save(graph("g (float[n, 3] x, float[3, 5] w) => (float[n, 5] y) { y = MatMul(x, w) }"), tmp_path / "m.onnx")
    files = [*sorted((ROOT / "tests/data").glob("format-*.t2e")), tmp_path / "m.onnx"]
    script = "import sys; sys.modules['torch'] = None; from torch2engine._cli.main import main\n"
    script += "sys.exit(max(main(['inspect', f, '--html', f'{n}.html']) for n, f in enumerate(sys.argv[1:])))"
    done = python("-c", script, *files, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.endswith(f"Wrote {len(files) - 1}.html\n"), done.stderr
    for number in range(len(files)):
        assert size(pictures_of((tmp_path / f"{number}.html").read_text(encoding="utf-8"))[0]["root"], "nodes") > 0


def test_a_file_without_its_graph(tmp_path):
    converted(nn.Linear(4, 2), torch.randn(1, 4), backend="auto").save(tmp_path / "m.t2e", graph=False)
    assert main(["inspect", str(tmp_path / "m.t2e"), "--html", str(tmp_path / "m.html")]) == 0
    page = (tmp_path / "m.html").read_text(encoding="utf-8")
    assert pictures_of(page)[0]["root"]["colour"] == "engine" and "[1, 2]" in words_of(page, "interface")


def test_a_page_does_not_replace_a_model(whole, tmp_path):
    whole.save(path := tmp_path / "m.t2e")
    before = path.read_bytes()
    with pytest.raises(t2e.InputError, match=r"must end in \.html"):
        whole.report.save(path)
    assert main(["inspect", str(path), "--html", str(path)]) == 2 and path.read_bytes() == before
    with pytest.raises(t2e.InputError, match="Cannot write"):
        whole.report.save(tmp_path / "missing" / "m.html")


def test_a_report_is_plain_data_and_keeps_nothing_alive():
    model = nn.Linear(512, 512)
    fast = converted(model, torch.randn(1, 512))
    report, graph = fast.report, fast._program.parts[0].graph
    watched = [weakref.ref(each) for each in (model, fast, graph, graph.weights["weight"].data.spool)]
    del model, fast, graph
    gc.collect()
    assert [each() for each in watched] == [None] * 4
    pickled = pickle.dumps(report)
    assert len(pickled) < 10_000 and set(report.to_dict()) == {each.name for each in dataclasses.fields(report)}
    for twin in (pickle.loads(pickled), copy.deepcopy(report)):
        assert twin == report and size(root_of(twin), "flops") == 2 * 512 * 512
    assert "input: float32[1, 512]" in t2e.Report.from_dict(report.to_dict()).to_html()


def test_layer_times_are_taken_once_and_only_for_a_page(whole, monkeypatch):
    """With no GPU, ONNX Runtime's times take the place of TensorRT's."""
    timer, taken = Timer(whole._times_for_report), []
    timings = whole._timings
    monkeypatch.setattr(whole, "_timer", timer)
    monkeypatch.setattr(whole, "_timings", lambda tensors: taken.append(timings(tensors)) or taken[-1])
    assert "float16" in str(whole.report) and not taken
    for copied in (copy.copy, copy.copy, copy.deepcopy):
        (picture,) = pictures_of(copied(whole.report).to_html())
        assert picture["measures"][0]["key"] == "time" and size(at(picture["root"], "body"), "time") > 0
        assert size(picture["root"], "time") == pytest.approx(sum(each.milliseconds for each in taken[0][0][1]))
    assert len(taken) == 1


@pytest.mark.gpu
def test_on_a_gpu_size_shows_time(whole, partial, tmp_path):
    for fast in (whole, partial):
        assert size(at(root_of(fast.report), "body"), "time") > 0
        assert re.search(r"runs on \d TensorRT engine.* times as (fast|long) as", fast.report.to_html())
    converted(nn.Linear(4, 2), torch.randn(1, 4)).engines[0].save(tmp_path / "m.engine")
    assert main(["inspect", str(tmp_path / "m.engine"), "--html", str(tmp_path / "m.html")]) == 0
    assert "not verified" in words_of((tmp_path / "m.html").read_text(encoding="utf-8"), "verdict")
