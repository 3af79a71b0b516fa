"""torch2engine triton"""

from __future__ import annotations

import argparse

from .._api.triton import export_triton
from .main import Result


def run(arguments: argparse.Namespace) -> Result:
    folder = export_triton(arguments.file, arguments.repository, name=arguments.name, overwrite=arguments.overwrite)
    config = (folder / "config.pbtxt").read_text(encoding="utf-8")
    return Result({"folder": str(folder), "config": config}, f"{config}Wrote {folder}")
