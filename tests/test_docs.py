"""The manual's code runs, page by page, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import onnx
import pytest
import torch

from torch2engine._build.rewrites import catalog
from torch2engine._cli.main import main
from torch2engine._export import decomposing

from .helpers import ROOT, python

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
MODEL = (
    '<ir_version: 9, opset_import: ["": 18]> model (float[batch, 16] input) => (float[batch, 16] y) {y = Tanh(input)}'
)


def blocks(name, slow=False):
    """The language and the text of each block of code. The fence of a slow one has that word after the language."""
    text = PAGES[name].read_text(encoding="utf-8")
    return re.findall(rf"^```(python|sh){' slow' * slow}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("torch2engine ")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with the models that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    shutil.copy(ROOT / "tests/data/format-3-state.t2e", "model.t2e")
    for registry in (catalog, decomposing):
        monkeypatch.setattr(registry, "_registered", [])
    return tmp_path


def run(language, text, scope):
    if language == "python":
        exec(compile(text, "the manual", "exec"), scope)
    for words in commands(text):
        if words[0] == "triton":
            pytest.importorskip("tritonclient")
        assert main(words) == 0


@pytest.mark.parametrize(
    "name", [name for name in PAGES if any(kind == "python" or commands(text) for kind, text in blocks(name))]
)
def test_the_code_runs(name, folder):
    scope = {"__name__": "manual"}
    for language, text in blocks(name):
        run(language, text, scope)


def with_local_inputs(text):
    """Writes the pictures and the recording that a recipe reads. Large downloads become random models."""
    if ".jpg" in text:
        from PIL import Image
        from skimage import data

        Image.fromarray(data.coffee()).save("wide.jpg")
        Image.fromarray(data.chelsea()[:, 100:340]).save("tall.jpg")
    if "speech.wav" in text:
        done = python(ROOT / "examples/tts.py", "The quick brown fox.", "speech.wav", "--longest", 80)
        assert done.returncode == 0, done.stderr[-2000:]
    if "diffusers" in text:
        from benchmarks.recipe_programs import stable_diffusion

        pipe = stable_diffusion(small=True).target.to(torch.float32)
        pipe.save_pretrained("stable-diffusion-v1-5/stable-diffusion-v1-5")
    return text.replace("yolo11n.pt", "yolo11n.yaml")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.* runs in PyTorch, as")
@pytest.mark.parametrize(
    ("language", "text"),
    [pytest.param(*block, id=f"{name}-{n}") for name in PAGES for n, block in enumerate(blocks(name, slow=True), 1)],
)
def test_a_slow_block_runs_by_itself_and_on_engines(language, text, folder, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(folder))
    run(language, with_local_inputs(text), {"__name__": "manual"})


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", PAGES[name].read_text(encoding="utf-8")):
        path = PAGES[name].parent / (target or name)
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8", errors="ignore"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.slow
@pytest.mark.no_gpu
def test_the_install_without_torch(tmp_path):
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    interpreter = tmp_path / "venv" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    for line in next(text for _, text in blocks("deployment.md") if "--no-deps" in text).splitlines():
        subprocess.run([interpreter, "-m", *line.split()], check=True, cwd=tmp_path / "clone")
    script = "import importlib.util, numpy, sys, torch2engine as t2e; print(importlib.util.find_spec('torch'), "
    script += "t2e.load_numpy(sys.argv[1])(numpy.ones((3, 4), 'f')).shape)"
    command = [interpreter, "-c", script, ROOT / "tests/data/format-2.t2e"]
    assert subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True).stdout == "None (3, 3)\n"
