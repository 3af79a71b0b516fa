import dataclasses
import hashlib
import json
import random
import shutil
import subprocess
import sys
import warnings
import zipfile

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._core.storage import archive

from ...helpers import BATCH, ROOT, assert_same, linear, module, python

FORMAT_1 = ROOT / "tests/data/format-1.t2e"
FORMAT_2 = ROOT / "tests/data/format-2.t2e"
FORMAT_3_STATE = ROOT / "tests/data/format-3-state.t2e"
FORMAT_3_PROGRAM = ROOT / "tests/data/format-3-program.t2e"
pytestmark = pytest.mark.filterwarnings("ignore:.*was rebuilt")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    kind: torch.dtype


def rewritten(path, change):
    with zipfile.ZipFile(FORMAT_1) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


def test_a_saved_module_loads_and_keeps_its_guards(tmp_path):
    model = linear()
    fast = t2e.convert(model, torch.randn(2, 4), **BATCH)
    fast.save(tmp_path / "m.t2e")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rebuilt")
        loaded = t2e.load(tmp_path / "m.t2e")
    x = torch.randn(5, 4)
    assert_same(model(x), loaded(x=x))
    assert (loaded.engines[0].plan, loaded.report.to_dict()) == (fast.engines[0].plan, fast.report.to_dict())
    with pytest.raises(t2e.InputError, match="batch=9"):
        loaded(torch.randn(9, 4))
    assert [path.name for path in tmp_path.iterdir()] == ["m.t2e"]


def test_a_format_1_file_opens():
    """It holds {"y": relu(x @ w.T) * scale}, with w = arange(12).view(3, 4) / 10 - 0.5, converted for scale=2."""
    x = torch.randn(3, 4)
    expected = (x @ (torch.arange(12.0).view(3, 4) / 10 - 0.5).T).relu() * 2
    assert_same(expected, t2e.load(FORMAT_1)(x, scale=2)["y"])


def test_the_samples_are_not_in_the_file(tmp_path):
    x = torch.randn(2, 4)
    t2e.convert(linear(), x).save(tmp_path / "m.t2e")
    assert x[0].numpy().tobytes() not in (tmp_path / "m.t2e").read_bytes()
    assert archive.load_program(tmp_path / "m.t2e", {}).parts[0].test_case.inputs[0].shape == (2, 4)


def test_output_classes_come_from_the_model_or_become_records(tmp_path):
    model, x = module(lambda self, x: (Scores(x + 1, x.dtype), x.max(1))), torch.randn(2, 4)
    t2e.convert(model, x).save(tmp_path / "m.t2e")
    record, extremes = t2e.load(tmp_path / "m.t2e")(x)
    assert (isinstance(record, dict), record.kind, type(extremes)) == (True, torch.float32, torch.return_types.max)
    assert_same([x + 1] * 2, [record.logits, record["logits"]])
    assert type(t2e.load(tmp_path / "m.t2e", model=model)(x)[0]) is Scores


def test_loading_imports_nothing_that_the_file_names(tmp_path):
    named = dataclasses.make_dataclass("Zen", ["y"])
    named.__module__ = "this"
    t2e.convert(module(lambda self, x: named(x + 1)), torch.ones(2)).save(tmp_path / "m.t2e")
    assert t2e.load(tmp_path / "m.t2e")(torch.ones(2)).y.tolist() == [2, 2]
    assert "this" not in sys.modules


def test_a_newer_format_is_named(tmp_path):
    path = rewritten(
        tmp_path / "m.t2e", lambda name, data: json.dumps({"format": 4}) if name.endswith(".json") else data
    )
    with pytest.raises(t2e.LoadError, match="format 4.*Upgrade"):
        t2e.load(path)


@pytest.mark.parametrize("member", ["torch2engine.json", "engines/0/plan", "engines/0/weights", "engines/0/graph.onnx"])
def test_an_altered_member_is_refused(tmp_path, member):
    path = rewritten(tmp_path / "m.t2e", lambda name, data: data + b" " if name == member else data)
    with pytest.raises(t2e.LoadError, match="checksum"):
        t2e.load(path)


def test_a_cut_or_damaged_file_gives_a_load_error_or_the_same_contents(tmp_path):
    data, chance, path = FORMAT_1.read_bytes(), random.Random(0), tmp_path / "m.t2e"
    plan, refused = archive.load_program(FORMAT_1, {}).parts[0].engine.plan, 0
    for number in range(200):
        place = (
            chance.randrange(len(data) - 2000 * (number % 2), len(data)) if number % 2 else chance.randrange(len(data))
        )
        path.write_bytes(data[:place] + (b"" if number % 4 == 0 else bytes([data[place] ^ 0xFF]) + data[place + 1 :]))
        try:
            assert archive.load_program(path, {}).parts[0].engine.plan == plan
        except t2e.LoadError:
            refused += 1
    assert refused > 100


def test_a_checkpoint_is_named(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "m.pt")
    with pytest.raises(t2e.LoadError, match="PyTorch checkpoint"):
        t2e.load(tmp_path / "m.pt")


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    loaded = t2e.load(FORMAT_1, backend="onnxruntime")
    (tmp_path / "m.t2e").write_text("old")
    monkeypatch.setattr(archive._Writer, "arrays", full_disk)
    with pytest.raises(t2e.Error, match="No space"):
        loaded.save(tmp_path / "m.t2e")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m.t2e", "old")]


def with_manifest(path, change, fixture=FORMAT_2):
    """A fixture with its manifest changed, and the manifest's checksum made right again."""
    with zipfile.ZipFile(fixture) as old, zipfile.ZipFile(path, "w") as new:
        manifest = json.loads(old.read("torch2engine.json"))
        change(manifest)
        text = json.dumps(manifest).encode()
        own = {"torch2engine.json": text, "torch2engine.sha256": hashlib.sha256(text).hexdigest()}
        for name in old.namelist():
            new.writestr(name, own.get(name) or old.read(name))
    return path


def test_a_format_2_file_opens_and_refits():
    """It holds a refittable Linear(4, 3) in fp16, with weights arange(12).view(3, 4) / 10 - 0.5 and no bias."""
    model, x = nn.Linear(4, 3, bias=False), torch.randn(3, 4)
    loaded = t2e.load(FORMAT_2)
    assert_same(x @ (torch.arange(12.0).view(3, 4) / 10 - 0.5).T, loaded(x), 1e-2)
    loaded.refit(model)
    assert_same(model(x), loaded(x), 1e-2)


def test_a_format_3_file_with_state_opens():
    """It holds a running sum of `x * gain`, which starts as None. The model has `sample_rate = 16000`."""
    loaded = t2e.load(FORMAT_3_STATE)
    assert [loaded(torch.ones(2), gain).tolist() for gain in (1.0, 0.5, 3.0)] == [[1, 1], [1.5, 1.5], [4.5, 4.5]]
    assert loaded.sample_rate == 16000


def two_layers():
    layers = {"first": nn.Linear(2, 2, bias=False), "second": nn.Linear(2, 2, bias=False)}
    for number, layer in enumerate(layers.values()):
        layer.weight.data = torch.arange(4.0).view(2, 2) + number
    return {name: layer.eval() for name, layer in layers.items()}


def test_a_format_3_file_from_accelerate_opens():
    engines = t2e.load(FORMAT_3_PROGRAM, model=(layers := two_layers()))
    with torch.no_grad():
        assert layers["second"](layers["first"](torch.ones(1, 2))).tolist() == [[11, 23]]
    assert ([part.name for part in engines.report.parts], engines.report.missed) == (["first", "second"], [])


@pytest.mark.parametrize("fixture", [FORMAT_2, FORMAT_3_STATE, FORMAT_3_PROGRAM], ids=lambda path: path.stem)
def test_a_manifest_with_any_value_anywhere_gives_a_load_error_or_a_module(tmp_path, fixture):
    chance, refused = random.Random(0), 0
    values = [None, True, -1, 0, 2**70, 1e308, "", "x", "../../x", [], [[]], [2**39] * 60, {}, {"kind": 1}, ["x"]]

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    def change(manifest):
        node, key = chance.choice(list(places(manifest)))
        node.pop(key) if chance.random() < 0.2 else node.__setitem__(key, chance.choice(values))

    for _ in range(600):
        model = two_layers() if fixture == FORMAT_3_PROGRAM else None
        try:
            path = with_manifest(tmp_path / "m.t2e", change, fixture)
            assert str(t2e.load(path, model=model, backend="onnxruntime").report)
        except t2e.LoadError:
            refused += 1
    assert refused > 200


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_absurd_sizes_and_paths_are_refused_under_a_memory_cap(tmp_path):
    with_manifest(tmp_path / "shape.t2e", lambda m: m["engines"][0]["weights"]["arrays"][0].update(shape=[2**39] * 2))
    with_manifest(tmp_path / "path.t2e", lambda m: m["checksums"].update({"../../outside": "0"}))
    for name, target in (("manifest.t2e", "torch2engine.json"), ("weights.t2e", "engines/0/weights")):
        with (
            zipfile.ZipFile(FORMAT_2) as old,
            zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED, True, 1) as new,
        ):
            for member in old.namelist():
                with new.open(member, "w") as file:
                    file.writelines([b" " * 2**20] * 400 if member == target else [old.read(member)])
    script = """
import pathlib, resource, sys, psutil, torch2engine as t2e
load, limit = t2e.load_numpy, psutil.Process().memory_info().vms + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        load(path, backend="onnxruntime")
    except t2e.LoadError as error:
        print(error.__cause__)
"""
    assert python("-c", script, tmp_path).stdout.splitlines() == [
        "the manifest is too large",
        "it names a member '../../outside'",
        "engines/0/weights has the wrong size",
        "its members claim more bytes than the file has",
    ]


def test_a_kill_during_save_leaves_the_old_file_whole(tmp_path):
    script = """
import sys, time
from torch2engine._core.storage import archive
def halfway(*_):
    print("writing", flush=True)
    time.sleep(60)
program, archive._Writer.arrays = archive.load_program(sys.argv[1], {}), halfway
archive.save_program(program, sys.argv[1])
"""
    path = shutil.copy(FORMAT_1, tmp_path / "m.t2e")
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE, cwd=ROOT) as child:
        assert child.stdout.readline().strip() == b"writing"
        child.kill()
    assert path.read_bytes() == FORMAT_1.read_bytes()
