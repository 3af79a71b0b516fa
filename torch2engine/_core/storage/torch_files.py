"""Telling PyTorch's model files apart by their contents, without loading them."""

from __future__ import annotations

import zipfile
from pathlib import PurePosixPath

from ...errors import LoadError
from .files import PathLike, as_path, opened

EXPORTED_PROGRAM, TORCHSCRIPT = "an exported program", "a TorchScript module"


def torch_format(path: PathLike) -> str | None:
    """Which of the two a file is, if either. Raises `LoadError` for an archive of PyTorch's that holds no model."""
    with opened(path) as file:
        head = file.read(256)
        if not head.startswith(b"PK\x03\x04") or b"torch2engine" in head:
            return None
        try:
            names = ["/".join(PurePosixPath(name).parts[1:]) for name in zipfile.ZipFile(file).namelist()]
        except (zipfile.BadZipFile, OSError, ValueError):
            raise LoadError(f"{path} is a zip archive that is cut short or damaged. Save or copy it again.") from None
    if "constants.pkl" in names:
        return TORCHSCRIPT
    if any(name.startswith("models/") and name.endswith(".json") for name in names):
        return EXPORTED_PROGRAM
    if any(name.startswith("data/aotinductor/") for name in names):
        raise LoadError(f"{path} is a package that AOTInductor compiled. Save the program with torch.export.save.")
    return None


def is_torch_file(path: PathLike) -> bool:
    """Loading such a file can run code, so one that is named as an ONNX file never counts."""
    return as_path(path).suffix.lower() != ".onnx" and torch_format(path) is not None
