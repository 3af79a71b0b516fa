"""Loading `.pt2` and TorchScript files."""

from __future__ import annotations

import os
import zipfile
from typing import Any

import torch

from ..._core.storage.files import opened
from ..._core.storage.torch_files import TORCHSCRIPT, is_torch_file, torch_format
from ...errors import LoadError, brief
from ..quiet import quiet


def loaded(model: Any) -> Any:
    """The module or the program in one of PyTorch's files. Anything else is given back as it is."""
    if not isinstance(model, (str, os.PathLike)) or not is_torch_file(model):
        return model
    kind = torch_format(model)
    with opened(model) as file, quiet():
        try:
            if damaged := zipfile.ZipFile(file).testzip():  # torch reads weights without testing their checksums.
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            file.seek(0)
            if kind == TORCHSCRIPT:
                return torch.jit.load(file, map_location=None if torch.cuda.is_available() else "cpu")
            return torch.export.load(file)
        except Exception as error:
            raise LoadError(
                f"{model} is {kind} that torch {torch.__version__} cannot load: {brief(error)} If it is not damaged, "
                "import the package that defines its operators, or save it again with this version of torch."
            ) from error
