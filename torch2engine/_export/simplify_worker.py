"""Runs onnxsim on one file, and writes the result over it. Runs in the child process only."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

from .._core.child import Message, Send
from ..errors import brief

_FAULTY_PASSES = ["eliminate_if_with_const_cond"]  # It loses the constants inside the branch.
# onnxsim imports these where it can, for features that are not used here. Together they take seconds.
_UNUSED_IMPORTS = ("torch", "sympy", "rich")


def _simplifier() -> Any:
    """Imports it without running the package's `__init__`, whose other tools take half a second to import."""
    if (package := importlib.util.find_spec("onnxsim")) is not None:
        sys.modules["onnxsim"] = importlib.util.module_from_spec(package)
    return importlib.import_module("onnxsim.onnx_simplifier")


def work(job: Message, send: Send) -> Message:
    sys.modules.update(dict.fromkeys(_UNUSED_IMPORTS))  # type: ignore[arg-type]  # None makes an import fail.
    path = Path(job["graph"])
    try:
        import onnx

        model = onnx.load_from_string(path.read_bytes())
        # Folding a large Expand or Tile would only trade a cheap layer for a large constant.
        result, _ = _simplifier().simplify(model, tensor_size_threshold="1MB", skipped_optimizers=_FAULTY_PASSES)
        path.write_bytes(result.SerializeToString())
    except Exception as error:
        return {"problem": brief(error)}
    return {}
