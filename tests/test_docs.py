"""The manual's code runs, page by page, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest

from torch2engine._build.rewrites import catalog
from torch2engine._cli.main import main
from torch2engine._export import decomposing

from .helpers import ROOT

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for registry in (catalog, decomposing):
        monkeypatch.setattr(registry, "_registered", [])
    scope = {"__name__": "manual"}
    for block in blocks(name, "python"):
        exec(compile(block, name, "exec"), scope)
    assert "t2e" in scope
    for line in (line for block in blocks(name, "sh") for line in block.splitlines()):
        if line.startswith("torch2engine triton"):
            pytest.importorskip("tritonclient")
        if line.startswith("torch2engine "):
            assert main(shlex.split(line, comments=True)[1:]) == 0


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", PAGES[name].read_text(encoding="utf-8")):
        path = PAGES[name].parent / (target or name)
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.slow
@pytest.mark.no_gpu
def test_the_install_without_torch(tmp_path):
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    for line in blocks("deployment.md", "sh")[0].splitlines():
        subprocess.run([python, "-m", *line.split()], check=True, cwd=tmp_path / "clone")
    script = "import importlib.util, numpy, sys, torch2engine as t2e; print(importlib.util.find_spec('torch'), "
    script += "t2e.load_numpy(sys.argv[1])(numpy.ones((3, 4), 'f')).shape)"
    command = [python, "-c", script, ROOT / "tests/data/format-2.t2e"]
    assert subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True).stdout == "None (3, 3)\n"
