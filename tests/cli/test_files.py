"""Files as people keep them."""

import json
import unicodedata

import numpy as np
import onnx
import pytest

from torch2engine._cli.main import main
from torch2engine._core.graph.onnx_files import read_onnx

from ..helpers import graph

WEIGHTS = np.random.default_rng(0).normal(size=(24, 24)).astype("f")


def save_with_external_data(path, location):
    model = graph("g (float[n, 24] x) => (float[n, 24] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, path, "protobuf", save_as_external_data=True, location=location)


def test_every_command_takes_spaces_accents_a_tilde_and_upper_case(tmp_path, monkeypatch, capsys):
    def run(*words):
        assert main([*words, "--json"]) == 0, capsys.readouterr().out
        return json.loads(capsys.readouterr().out)

    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    folder, stem = tmp_path / "Mes modèles", unicodedata.normalize("NFD", "réseau final")
    folder.mkdir()
    save_with_external_data(folder / f"{stem}.ONNX", "poids é.DATA")
    for name, rows in (("un é.NPZ", 2), ("deux.npz", 5)):
        with (folder / name).open("wb") as file:
            np.savez_compressed(file, x=np.asfortranarray(WEIGHTS[:rows]))
    base = f"~/Mes modèles/{stem}"
    samples = ["--samples=~/Mes modèles/un é.NPZ", "--samples", "~/Mes modèles/deux.npz"]
    data = run(f"--onnx={base}.ONNX", f"--output={base}.T2E", f"--saveEngine={base}.PLAN", *samples)
    assert data["written"] == [str(folder / f"{stem}.{suffix}") for suffix in ("T2E", "PLAN")]
    assert data["report"]["profiles"][0]["n"][2] == 5
    assert run("inspect", f"{base}.ONNX")["weight_bytes"] == WEIGHTS.nbytes
    assert run("inspect", f"{base}.T2E")["kind"] == "t2e"
    assert run("check", f"{base}.ONNX")["blockers"] == []
    for suffix in ("T2E", "ONNX"):
        assert run("bench", f"{base}.{suffix}", "--shapes=x:3x24", "--calls=1")["shapes"] == {"x": [3, 24]}
    pytest.importorskip("tritonclient")
    run("triton", f"{base}.T2E", "~/Mes modèles/dépôt")
    assert (folder / "dépôt/réseau final/1/model.plan").is_file()


@pytest.mark.parametrize("data_is_beside", ["the link", "its target"])
def test_external_data_of_a_linked_model(tmp_path, data_is_beside):
    """A model hub's cache has links with the real names, which lead to files that are named by their hashes."""
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    save_with_external_data(blobs / "1a", "model.data")
    (tmp_path / "model.onnx").symlink_to(blobs / "1a")
    if data_is_beside == "the link":
        (tmp_path / "model.data").symlink_to((blobs / "model.data").rename(blobs / "2b"))
    assert np.array_equal(read_onnx(tmp_path / "model.onnx").weights["w"].read(), WEIGHTS)
