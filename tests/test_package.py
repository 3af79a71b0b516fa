import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import torch2engine as t2e
from torch2engine._core.paths import PACKAGE_ROOT

from .helpers import ROOT, python

JOB = """
import torch, torch2engine as t2e
fast = t2e.convert(torch.nn.Linear(2, 3), torch.ones(1, 2))
assert "<script>" in fast.report.to_html()  # The page's own files are installed too.
print(t2e.__file__, len(fast.engines), tuple(fast(torch.ones(1, 2)).shape))
"""


def loaded_after(statement):
    return set(python("-c", f"import sys; {statement}; print(*sys.modules)").stdout.split())


def test_importing_is_light():
    loaded = loaded_after("import torch2engine")
    assert "torch2engine" in loaded
    assert not loaded & {"torch", "numpy", "onnx", "tensorrt", "tensorrt_rtx", "torch2engine._core.gpu.cuda"}


def test_files_and_execution_need_no_torch_exporter_or_builder():
    loaded = loaded_after("import torch2engine._core.storage.archive, torch2engine._runtime.on_tensorrt")
    assert "torch2engine._core.storage.archive" in loaded
    assert not loaded & {"torch", "torch2engine._export", "torch2engine._build"}


def test_the_package_root_is_the_folder_that_holds_all_source():
    """The cache hashes the source under it, and would otherwise serve stale engines."""
    assert Path(t2e.__file__).parent == PACKAGE_ROOT


def test_the_public_names():
    assert [name for name in t2e.__all__ if getattr(t2e, name).__name__ != name] == []
    assert (t2e.export.export_onnx, t2e.build.build_engine) == (t2e.export_onnx, t2e.build_engine)
    errors = (t2e.ExportError, t2e.BuildError, t2e.VerificationError, t2e.InputError, t2e.LoadError)
    assert all(issubclass(error, t2e.Error) for error in (*errors, t2e.EnvironmentProblem))
    assert issubclass(t2e.InputError, ValueError)


@pytest.mark.parametrize(("target", "extras"), [("demo", ".[demo,rtx]"), ("test", ".[dev,rtx]")])
def test_make_installs_only_what_its_target_needs(tmp_path, target, extras):
    if not shutil.which("make"):
        pytest.skip("needs make")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    done = subprocess.run(
        ["make", "-n", target, "VARIANT=rtx"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert re.findall(r'--editable "(.*)"', done.stdout) == [extras]


@pytest.fixture
def checkout(tmp_path):
    subprocess.run([shutil.which("git"), "clone", "-q", ROOT, tmp_path / "checkout"], check=True)
    return tmp_path / "checkout"


def uv(*args):
    done = python("-m", "uv", *args)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(tmp_path, checkout, source):
    if source == "wheel":
        assert python("-m", "build", "--wheel", "-o", tmp_path, checkout).returncode == 0
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{checkout.as_uri()}"
    assert python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", target).returncode == 0
    shutil.rmtree(checkout)
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    assert python("-c", JOB, **outside).stdout.strip() == f"{tmp_path / 'site/torch2engine/__init__.py'} 1 (1, 3)"
    assert python(tmp_path / "site/bin/torch2engine", "--version", **outside).stdout.strip() == t2e.__version__


@pytest.mark.slow
@pytest.mark.parametrize("cuda", ["cu12", "cu13"])
def test_the_oldest_python_can_install_the_extra_for_each_cuda(checkout, cuda):
    oldest = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["requires-python"].removeprefix(">=")
    pins = uv("pip", "compile", checkout / "pyproject.toml", "--extra", f"rtx-{cuda}", "--python-version", oldest)
    assert re.findall(r"^tensorrt-rtx-(\w+)-libs==", pins, re.MULTILINE) == [cuda]


@pytest.mark.slow
def test_the_lowest_versions_do_the_main_job(tmp_path, checkout):
    """It downloads the oldest torch, with its CUDA libraries."""
    interpreter = tmp_path / "venv" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    install = ("pip", "install", "--python", interpreter)
    uv(*install, "--resolution", "lowest-direct", "-r", checkout / "pyproject.toml", "--extra", "rtx")
    uv(*install, "--no-deps", checkout)
    job, doctor = (
        subprocess.run([interpreter, "-I", *command], cwd=tmp_path, capture_output=True, text=True, check=False)
        for command in (["-c", JOB], ["-m", "torch2engine", "doctor", "--full", "--json"])
    )
    assert job.stdout.endswith(" 1 (1, 3)\n"), job.stderr[-2000:]
    found = json.loads(doctor.stdout)
    failed = [each["check"] for each in found["checks"] if each["result"] == "failed"]
    assert failed == ([] if found["gpus"] else ["int8"])  # TensorRT-RTX 1.4 needs a GPU to build int8.
