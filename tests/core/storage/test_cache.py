import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._cli.main import main
from torch2engine._core.storage.cache import Cache

from ...helpers import assert_same, linear, python

JOB = """
import torch, torch2engine as t2e
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 6), torch.randn(2, 4)
fast = t2e.convert(model, x)
print(fast.report.from_cache, torch.allclose(fast(x).cpu(), model(x), atol=1e-2))
"""
# Opens one entry again and again while it is being replaced, or dies halfway through writing it.
WRITER = """
import os, sys
from torch2engine._core.storage import archive, cache as caches
cache, program = caches.Cache.of(True), archive.load_program(sys.argv[1], {})
if sys.argv[2] == "die":
    archive._Writer.arrays = lambda *_: os._exit(9)
for _ in range(30):
    cache.put("0" * 64, program)
    assert cache.get("0" * 64).parts[0].engine.plan == program.parts[0].engine.plan
"""


@pytest.mark.slow
def test_a_new_process_reuses_the_engine():
    assert [python("-c", JOB).stdout.split() for _ in range(2)] == [["False", "True"], ["True", "True"]]


def test_the_key_covers_graph_weights_samples_and_options():
    model, x = linear(), torch.randn(2, 4)
    first, again = t2e.convert(model, x), t2e.convert(model, x, timeout=100)
    assert (first.report.from_cache, again.report.from_cache) == (False, True)
    assert again.engines[0].plan == first.engines[0].plan
    assert not {"simplify", "build"} & set(again.report.seconds)
    other_graph = nn.Sequential(model, nn.Tanh())
    misses = [t2e.convert(other_graph, x), t2e.convert(model, x * 2), t2e.convert(model, x, precision="fp16")]
    model.layer.bias.data += 1
    misses += [t2e.convert(model, x), t2e.convert(model, x, cache=False)]
    assert [each.report.from_cache for each in misses] == [False] * 5
    assert_same(model(x), misses[-2](x))


def test_a_damaged_or_wrong_entry_is_rebuilt(tmp_path):
    model, x = linear(), torch.randn(2, 4)
    t2e.convert(model, x, cache=tmp_path)
    (entry,) = tmp_path.iterdir()
    for spoil in (lambda: entry.write_bytes(entry.read_bytes()[:-50]), lambda: t2e.convert(linear(), x).save(entry)):
        spoil()
        fast = t2e.convert(model, x, cache=tmp_path)
        assert not fast.report.from_cache
        assert_same(model(x), fast(x))
    assert t2e.convert(model, x, cache=tmp_path).report.from_cache


def test_eight_processes_at_once_and_one_that_dies(tmp_path, cache_folder):
    t2e.convert(linear(), torch.randn(2, 4), cache=False).save(tmp_path / "m.t2e")
    with ThreadPoolExecutor(9) as pool:
        done = list(pool.map(lambda fate: python("-c", WRITER, tmp_path / "m.t2e", fate), ["die", *["live"] * 8]))
    assert [(each.returncode, each.stderr) for each in done] == [(9, ""), *[(0, "")] * 8]
    (draft,) = cache_folder.glob(".*.part")
    os.utime(draft, (0, 0))
    Cache.of(True).trim(1 << 30)
    assert [path.name for path in cache_folder.iterdir()] == ["0" * 64 + ".t2e"]


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    program = t2e.convert(linear(), torch.randn(2, 4), cache=False)._program
    (tmp_path / "mine.t2e").write_text("not the cache's")
    Cache(tmp_path, 1 << 30).put("a" * 64, program)
    cache = Cache(tmp_path, int(2.5 * Cache(tmp_path, 0).entries()[0].size))
    cache.put("b" * 64, program)
    for age, entry in enumerate(sorted(cache.entries(), key=lambda entry: entry.path.name)):
        os.utime(entry.path, (age, age))
    assert cache.get("a" * 64) is not None
    cache.put("c" * 64, program)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "c", "m"]


def test_the_command_lists_and_clears(capsys, cache_folder):
    t2e.convert(linear(), torch.randn(2, 4))
    assert main(["cache", "--json"]) == 0
    assert [row["holds"] for row in json.loads(capsys.readouterr().out)["entries"]] == ["x: float32[2, 4], float32"]
    assert main(["cache", "clear"]) == 0
    assert "Removed 1" in capsys.readouterr().out
    assert list(cache_folder.iterdir()) == []


def test_a_folder_that_cannot_be_written_costs_only_the_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert len(t2e.convert(linear(), torch.randn(2, 4), cache=tmp_path / "file").engines) == 1
    monkeypatch.setenv("TORCH2ENGINE_CACHE_MIB", "4G")
    with pytest.raises(t2e.InputError, match="whole number of MiB"):
        t2e.convert(linear(), torch.randn(2, 4))
