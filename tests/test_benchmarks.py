"""The speed benchmarks write their tables from results, which needs no GPU."""

import shutil

from benchmarks import speed, tables

from .helpers import ROOT


def test_a_run_replaces_only_its_own_table(tmp_path, monkeypatch):
    page, path = shutil.copy(ROOT / "docs/speed.md", tmp_path), tmp_path / "speed.json"
    results = {
        "convnext_tiny-8": {"plain": {"ms": 8.0, "right": True}, "torch2engine": {"ms": 1.0, "right": True}},
        "dac_decoder-1x200": {"plain": {"ms": 1.0, "right": False}, "torch2engine": {"ms": 2.0, "right": True}},
        "swin_t-32": {"plain": {"ms": 1.0, "right": True}, "torch2engine": {"failed": "not ready in time"}},
    }
    tables.save(path, {"gpu": "A GPU", "tensorrt": "1", "torch": "2", "groups": ["others"], "results": results})
    monkeypatch.setattr("sys.argv", ["speed", "--from-json", str(path), "--page", page])
    assert speed.main() == 1
    before, after = ((folder / "speed.md").read_text(encoding="utf-8") for folder in (ROOT / "docs", tmp_path))
    assert "| dac_decoder-1x200, set aside | 1.000, wrong | 2.000 |" in after
    assert "| swin_t-32 | 1.000 | failed |" in after
    assert "| torch2engine's speed-up | 2.000 (least 0.50, of 2) |" in after
    assert "| on those set aside | 0.500 (least 0.50, of 1) |" in after
    assert before.split("<!-- others -->")[0] == after.split("<!-- others -->")[0]
    assert before.split("<!-- end of others -->")[1] == after.split("<!-- end of others -->")[1]
