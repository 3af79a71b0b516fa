"""torch2engine doctor"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import platform

from .. import __version__
from .._core.gpu import cuda
from .._core.gpu.tensorrt import RTX, STANDARD, VARIANT_VARIABLE, VARIANTS, chosen_variant
from ..errors import EnvironmentProblem, brief
from .main import EXIT_CODES, Result

_LIBRARIES = ("torch", "numpy", "onnx", "onnx_ir", "onnxscript", "onnxsim", "onnxruntime")


def run(arguments: argparse.Namespace) -> Result:
    libraries, problems, advice = {}, [], []
    for name in _LIBRARIES:
        try:
            libraries[name] = str(importlib.import_module(name).__version__)
        except Exception as error:
            libraries[name] = f"does not import ({brief(error, 120)})"
            problems.append(f"Run: pip install --force-reinstall {name}")
    gpus = [cuda.describe(index) for index in range(cuda.device_count())]
    if not gpus:
        advice.append("No NVIDIA GPU or driver was found. Calls will run on ONNX Runtime's CPU provider.")
    if not problems:
        from .._build.builder.choice import problem_with  # It needs the libraries above.

        if gpus and not importlib.import_module("torch").cuda.is_available():
            problems.append("torch cannot use the GPU. Install a CUDA build of torch that the driver supports.")
        found = {variant: problem_with(variant, 0 if gpus else None) for variant in VARIANTS.values()}
        libraries.update(
            {v.module: problem or f"{v.load().__version__}, builds a test engine" for v, problem in found.items()}
        )
        if (chosen := chosen_variant()) and found[chosen]:
            problems.append(f"{VARIANT_VARIABLE} chooses {chosen.title}, which does not work here. Unset it.")
        if all(found.values()):
            problems.append(f"No TensorRT works here. Run: {(STANDARD if gpus else RTX).install_hint}")
    facts = {
        "torch2engine": __version__,
        "python": f"{platform.python_version()} on {platform.system()}",
        "driver": f"CUDA {version}" if (version := cuda.driver_version()) else "none",
        "gpus": "; ".join(gpus) or "none",
    }
    lines = [f"{name:<14}{value}" for name, value in {**facts, **libraries}.items()]
    data: dict[str, object] = {**facts, "gpus": gpus, "libraries": libraries, "problems": problems, "advice": advice}
    if arguments.full and not problems:
        from .self_test import run_checks, table  # It needs the libraries above too.

        outcomes = run_checks()
        data["checks"] = list(map(dataclasses.asdict, outcomes))
        lines += ["", table(outcomes), ""]
        if failed := [outcome.check for outcome in outcomes if outcome.result == "failed"]:
            problems.append(f"These checks failed: {', '.join(failed)}. Paste all of the above into a bug report.")
    return Result(data, "\n".join([*lines, *advice, *problems]), EXIT_CODES[EnvironmentProblem] if problems else 0)
