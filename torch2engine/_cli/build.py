"""torch2engine build"""

from __future__ import annotations

import argparse
from pathlib import Path

from .._builder.choice import choose_flavour, require_working
from .._devices import gpu_index
from ..errors import InputError
from .main import Result
from .shapes import build_options


def run(arguments: argparse.Namespace) -> Result:
    if (arguments.file is None) == (arguments.onnx is None):
        raise InputError("Name one ONNX file: torch2engine build model.onnx -o model.t2e")
    source = Path(arguments.file or arguments.onnx)
    output = arguments.output or (None if arguments.saveEngine else source.with_suffix(".t2e"))
    targets = [Path(path) for path in (output, arguments.saveEngine) if path]
    if len({path.resolve() for path in (source, *targets)}) <= len(targets):
        raise InputError("The ONNX file, -o and --saveEngine must all be different files.")
    for path in targets:  # Checked now, so that no long build is lost to a typing error.
        if not path.resolve().parent.is_dir() or path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder, or its folder does not exist.")
    options = build_options(arguments)
    if arguments.saveEngine and choose_flavour(gpu_index(None)) is None:
        require_working(None)
    from .._convert import convert  # It brings in torch, which the checks above need not wait for.

    module = convert(source, verify=not arguments.no_verify, tolerance=arguments.tolerance, **options)
    if output:
        module.save(output)
    if arguments.saveEngine:
        module.engines[0].save(arguments.saveEngine)
    written = list(map(str, targets))
    return Result(
        {"written": written, "report": module.report.to_dict()}, f"{module.report}\nWrote {' and '.join(written)}"
    )
