"""Files and the process around them: permissions, a full disk, temporary files, forks and folder names."""

import multiprocessing
import os
import stat
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._core.storage.source_paths import relative
from torch2engine._core.storage.spool import spooled

from ...helpers import BATCH, assert_same, graph, module

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore::torch2engine.ConversionWarning", "ignore:.*fork.*:DeprecationWarning")
ON_CPU = {"backend": "onnxruntime", "simplify": False, "cache": False}


@pytest.fixture(scope="module")
def fast():
    return t2e.convert(graph("g (float[2] x) => (float[2] y) { y = Relu(x) }"), **ON_CPU)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model whose 20 MB of weights wait in a temporary file, and its saved file."""
    model, path = nn.Embedding(5000, 1024).requires_grad_(False), tmp_path_factory.mktemp("large") / "model.t2e"
    t2e.convert(model, torch.tensor([1, 2]), **ON_CPU).save(path)
    return model, path


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_permissions_and_links(fast, tmp_path, mode):
    path, link = tmp_path / "model.t2e", tmp_path / "latest.t2e"
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    fast.save(link)
    assert (stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (mode, True)
    assert t2e.load(path, backend="onnxruntime").inputs == fast.inputs


def test_a_pipe_is_written_to_and_not_replaced(fast, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fast.save(pipe)
        assert reader.read().startswith(b"PK") and pipe.is_fifo()


def test_a_tilde_is_the_home_folder(fast, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fast.save("~/model.t2e")
    t2e.load("~/model.t2e", backend="onnxruntime")._program.parts[0].graph.save("~/model.onnx")
    assert t2e.convert("~/model.onnx", **ON_CPU).inputs == fast.inputs
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.t2e"]


def test_no_room_for_temporary_files_is_not_blamed_on_the_model_or_its_file(large):
    (model, path), limits = large, resource.getrlimit(resource.RLIMIT_FSIZE)
    small = nn.Embedding(500, 1024)  # Its weights stay in memory until the builder needs them in a file.
    attempts = (
        lambda: t2e.load(path, cache=False),
        lambda: t2e.convert(model, torch.tensor([1, 2]), **ON_CPU),
        lambda: t2e.convert(small, torch.tensor([1, 2]), simplify=False, cache=False),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        for attempt in attempts:
            with pytest.raises(t2e.EnvironmentProblem, match=r"Cannot write a temporary file.*TMPDIR"):
                attempt()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def exit_codes(work, count=4):
    context = multiprocessing.get_context("fork")
    together = context.Barrier(count)
    workers = [context.Process(target=lambda: (together.wait(), work()), daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
    return [worker.exitcode for worker in workers]


def test_forked_workers_read_a_spool_at_the_same_time():
    first = spooled(bytes(17 << 20))
    chunks = [first.spool.add([bytes([number]) * 20_000]) for number in range(200)]

    def work():
        for _ in range(20):
            assert all(chunk.read() == bytes([number]) * 20_000 for number, chunk in enumerate(chunks))

    assert exit_codes(work) == [0] * 4


@pytest.mark.parametrize("called_before", [False, True])
def test_workers_forked_after_load_give_the_right_result(large, called_before):
    model, ids = large[0], torch.tensor([4999, 7])
    loaded, expected = t2e.load(large[1], backend="onnxruntime"), model(ids)
    if called_before:
        loaded(ids)
    assert exit_codes(lambda: assert_same(expected, loaded(ids))) == [0] * 4


@pytest.mark.slow
def test_a_part_that_fails_to_build_leaves_no_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = module(lambda self, x: torch.linalg.det(self.layer(x)), layer=nn.Linear(20, 20))
    assert t2e.convert(model, torch.randn(20, 20)).report.left_in_torch
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_saved_file_holds_no_folder_names(tmp_path):
    def forward(self, x):
        y = self.table(x) * self.table.weight.mean(0)
        return y if x.sum() > 0 and x.shape[0] < 100 else -y

    converted = t2e.convert(module(forward, table=nn.Embedding(9, 4)), torch.ones(2).long(), simplify=False, **BATCH)
    assert __file__ in str(converted.report)
    converted.save(tmp_path / "model.t2e")
    saved = (tmp_path / "model.t2e").read_bytes()
    assert str(Path(__file__).parent).encode() not in saved and tempfile.gettempdir().encode() + b"/" not in saved
    with pytest.raises(t2e.InputError, match=r"at test_files\.py:\d+"):
        t2e.load(tmp_path / "model.t2e")(torch.tensor([1, 9]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("submodule 'a' at /home/Jo O'Neil/my work/net.py:3", "submodule 'a' at net.py:3"),
        (r'File "C:\Users\jo\net.py", line 3', 'File "net.py", line 3'),
        ("at /opt/env/lib/site-packages/timm/models/vit.py:9", "at timm/models/vit.py:9"),
        ("node '/layer/Gather' and/or /a/b/c.py:1, (/d/e.py:2)", "node '/layer/Gather' and/or c.py:1, (e.py:2)"),
        ("at timm/models/vit.py:9", "at timm/models/vit.py:9"),
    ],
)
def test_source_paths_become_relative(text, expected):
    assert relative(text) == expected
