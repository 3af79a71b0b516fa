"""trtexec's flags. Each is followed, ignored with a note, or refused; none that changes the engine passes silently."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any

from .._core.gpu.builder_config import HARDWARE_LEVELS, BuilderConfig
from ..errors import InputError

# Networks are always explicit-batch and strongly typed, and calls use CUDA graphs. The others skip trtexec's timing.
_WITHOUT_EFFECT = ("--explicitBatch", "--stronglyTyped", "--useCudaGraph", "--skipInference", "--buildOnly")
# Each reason with its flags. One that ends in "=" takes a value.
_IGNORED = {
    "`torch2engine bench` times an engine": (
        "--warmUp= --iterations= --duration= --avgRuns= --streams= --infStreams= --percentile= --useProfile= "
        "--noDataTransfers --useSpinWait --threads --exportTimes="
    ),
    "--samples takes real inputs": "--loadInputs= --dumpOutput --exportOutput=",
    "`torch2engine inspect` describes an engine, and a module's profile() times its layers": (
        "--dumpProfile --dumpLayerInfo --exportProfile= --exportLayerInfo= --separateProfileRun --profilingVerbosity="
    ),
    "TensorRT chooses its tactics with its default settings": "--tacticSources= --minTiming= --avgTiming=",
}
_REFUSED = {
    "torch2engine builds for the GPU only, and not for a DLA": "--useDLACore --allowGPUFallback --buildDLAStandalone",
    "torch2engine does not build for the safety runtime": "--safe --restricted",
    "a calibration cache cannot be used. Pass real inputs with --samples FILE.npz": "--calib",
    "the batch is one of the inputs' axes. Set it with --shapes, or --minShapes and --maxShapes": "--batch --maxBatch",
    "torch2engine chooses which layers stay in float32. Leave it out, or set their types in the ONNX file": (
        "--precisionConstraints --layerPrecisions --layerOutputTypes --strictTypes"
    ),
    "weight streaming is not supported": "--allowWeightStreaming --weightStreamingBudget",
}
_FOR_LOADED_ENGINES = "--loadEngine --iterations --shapes --plugins --staticPlugins --dynamicPlugins --device"
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(B|[KMG](?:i?B)?)?", re.IGNORECASE)
_FORMAT_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class _Seen(argparse.Action):
    """Keeps each flag with its value."""

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, {**getattr(namespace, self.dest), flag: value})


def add_flags(command: argparse.ArgumentParser) -> None:
    """Those that only trtexec's command lines need."""
    add = command.add_argument_group("as for trtexec").add_argument
    add("--onnx", metavar="FILE", help="the ONNX file")
    add("--saveEngine", metavar="FILE", help="the raw plan to write")
    add("--loadEngine", metavar="FILE", help="build nothing, and run `bench FILE`")
    add("--memPoolSize", metavar="workspace:SIZE", help="--workspace, in MiB or with B, K, M or G")
    add("--builderOptimizationLevel", type=int, choices=range(6), help="how long to search for fast kernels")
    add("--noTF32", action="store_true", help="keep float32 matmuls and convolutions from rounding to TF32")
    add("--sparsity", choices=["disable", "enable", "force"], help="use sparse kernels for weights that are pruned")
    add("--versionCompatible", "--vc", action="store_true", help="let later TensorRT releases load the plan")
    levels = {name.lower(): name for name in ("none", *HARDWARE_LEVELS)}
    add(
        "--hardwareCompatibilityLevel",
        type=lambda text: levels.get(text.lower(), text),
        choices=list(levels.values()),
        help="let other GPUs load the plan",
    )
    add("--timingCacheFile", metavar="FILE", help="where to keep kernel timings from build to build")
    for side in ("input", "output"):
        add(f"--{side}IOFormats", metavar="TYPE:chw", help=f"must be the {side}s' own types")
    hidden: dict[str, Any] = {"action": _Seen, "dest": "trtexec_flags", "default": {}, "help": argparse.SUPPRESS}
    for flag in (*_WITHOUT_EFFECT, *" ".join(_IGNORED.values()).split()):
        add(flag.rstrip("="), nargs=None if flag.endswith("=") else 0, **hidden)
    for flag in " ".join(_REFUSED.values()).split():
        add(flag, nargs="?", **hidden)


def review(arguments: argparse.Namespace, words: Sequence[str]) -> list[str]:
    """Refuses the flags that cannot be followed, and gives a note on those that are ignored.

    With --loadEngine, `arguments` become those of `bench`.
    """
    given = arguments.trtexec_flags
    for reason, flags in _REFUSED.items():
        if refused := [flag for flag in flags.split() if flag in given]:
            raise InputError(f"{' and '.join(refused)} cannot be followed: {reason}.")
    if arguments.loadEngine is not None:
        return _as_bench(arguments, words)
    groups = {
        reason: [flag for flag in given if flag in flags.replace("=", "").split()] for reason, flags in _IGNORED.items()
    }
    ignored = [f"{', '.join(flags)} ({reason})" for reason, flags in groups.items() if flags]
    return [f"Ignored {'; '.join(ignored)}."] if ignored else []


def _as_bench(arguments: argparse.Namespace, words: Sequence[str]) -> list[str]:
    if arguments.saveEngine or arguments.output or arguments.file:
        raise InputError("--loadEngine times a finished engine, so it takes no other file to read or to write.")
    calls = arguments.trtexec_flags.get("--iterations")
    if calls is not None and not calls.isdecimal():
        raise InputError(f"--iterations is {calls!r}, but must be a whole number.")
    arguments.command, arguments.file, arguments.calls = "bench", arguments.loadEngine, calls and int(calls)
    used = (*_FOR_LOADED_ENGINES.split(), *_WITHOUT_EFFECT, "--json", "--verbose")
    flags = dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("--"))
    ignored = [flag for flag in flags if flag not in used]
    return [f"Ignored {', '.join(ignored)}: --loadEngine runs `torch2engine bench` on the engine as it is."] * bool(
        ignored
    )


def builder_config(arguments: argparse.Namespace) -> BuilderConfig:
    if arguments.sparsity == "force":
        raise InputError("--sparsity=force would overwrite weights with zeros. Prune the model, and use =enable.")
    level = arguments.hardwareCompatibilityLevel
    return BuilderConfig(
        optimization_level=arguments.builderOptimizationLevel,
        tf32=not arguments.noTF32,
        sparse_weights=arguments.sparsity == "enable",
        version_compatible=arguments.versionCompatible,
        hardware_compatibility=None if level == "none" else level,
        timing_cache=arguments.timingCacheFile,
    )


def workspace_bytes(pools: str) -> int:
    """Reads --memPoolSize. A bare number is in MiB, and each unit is a power of two."""
    pool, _, text = pools.partition(":")
    size = _SIZE.fullmatch(text.strip())
    if pool.strip() != "workspace" or size is None:
        raise InputError(f"--memPoolSize is {pools!r}, but only the workspace can be set, as in workspace:2048M.")
    return round(float(size[1]) * 1024 ** "BKMG".index((size[2] or "M")[0].upper()))


def require_own_formats(flag: str, text: str, dtypes: dict[str, str]) -> None:
    """The plan's inputs and outputs are linear, and of the graph's own types. One format stands for all tensors."""
    formats = [each.strip() for each in text.split(",")]
    if len(formats) not in (1, len(dtypes)):
        raise InputError(f"{flag} has {len(formats)} formats, but needs one, or one for each of {list(dtypes)}.")
    for (name, dtype), wanted in zip(dtypes.items(), formats * len(dtypes), strict=False):
        kind, _, layouts = wanted.partition(":")
        if _FORMAT_TYPES.get(kind, kind) != dtype or "chw" not in layouts.split("+"):
            raise InputError(
                f"{flag} asks for {name!r} as {wanted}, but the plan has it as {dtype} in the linear layout (chw). "
                "Leave the flag out, or change the type in the ONNX file."
            )


def choose_precision(
    asked: Sequence[str], has_samples: bool, is_quantized: Callable[[], bool]
) -> tuple[str | None, list[str]]:
    """The one precision that stands for trtexec's flags, which only allow types, and a note where it allows fewer."""
    allowed = {each for precision in asked for each in precision.split("+")}
    if "best" in allowed:
        if not (has_samples or allowed & {"int8", "fp8"} or is_quantized()):
            return "fp16", ["--best builds in fp16, as int8 needs real inputs (--samples FILE.npz)."]
        allowed = allowed - {"best"} | {"fp16", "fp8" if "fp8" in allowed else "int8"}
    quantized, halves = sorted(allowed & {"int8", "fp8"}), sorted(allowed & {"fp16", "bf16"}, reverse=True)
    if len(quantized) > 1 or ("fp32" in allowed and len(allowed) > 1):
        raise InputError(f"{' and '.join(sorted(allowed))} cannot be combined. Choose one.")
    notes = ["Of fp16 and bf16, only fp16 is used."] * (len(halves) > 1)
    if not quantized:
        return next(iter(halves or allowed), None), notes
    if is_quantized():
        notes += [f"The graph's Q/DQ nodes stay, and {half} is for the layers without any." for half in halves[:1]]
        return (halves or quantized)[0], notes
    if not has_samples:
        raise InputError(f"{quantized[0]} is calibrated on real inputs. Pass some with --samples FILE.npz.")
    if "fp16" in halves:
        return f"{quantized[0]}+fp16", notes
    return quantized[0], [f"What is not in {quantized[0]} stays in float32, and not in {halves[0]}."] if halves else []
