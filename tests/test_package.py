import os
import shutil
import subprocess
from pathlib import Path

import pytest

import torch2engine as t2e
from torch2engine._core.paths import PACKAGE_ROOT

from .helpers import ROOT, python

JOB = """
import torch, torch2engine as t2e
fast = t2e.convert(torch.nn.Linear(2, 3), torch.ones(1, 2))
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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(tmp_path, source):
    checkout = tmp_path / "checkout"
    subprocess.run([shutil.which("git"), "clone", "-q", ROOT, checkout], check=True)
    if source == "wheel":
        assert python("-m", "build", "--wheel", "-o", tmp_path, checkout).returncode == 0
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{checkout.as_uri()}"
    assert python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", target).returncode == 0
    done = python("-c", JOB, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout.strip() == f"{tmp_path / 'site/torch2engine/__init__.py'} 1 (1, 3)"
