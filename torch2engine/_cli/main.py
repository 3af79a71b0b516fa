"""Arguments, output and exit codes."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .. import __version__, errors
from .._core.options import PRECISIONS
from . import trtexec
from .shapes import BOUNDS, InProfile

EXIT_CODES = {
    errors.BuildError: 1,
    errors.ExportError: 1,
    errors.InputError: 2,
    errors.LoadError: 3,
    errors.VerificationError: 4,
    errors.EnvironmentProblem: 5,
}
_INTERRUPTED = 130
_EXIT_HELP = """exit codes:
  0 done   1 the model has blockers   2 bad arguments   3 unreadable file
  4 the result would be wrong   5 a library, driver or GPU is missing"""
_COMMANDS = {
    "build": (
        "build and verify an engine from an ONNX, .pt2 or TorchScript file",
        "build model.onnx -o model.t2e",
        "build model.onnx -o model.t2e --minShapes=x:1x3x64x64 --optShapes=x:8x3x64x64 --maxShapes=x:32x3x64x64",
        "--onnx=m.onnx --workspace=2048 --saveEngine=m.engine --shapes=input:1x3x650x417 --fp16 --explicitBatch",
    ),
    "check": ("list what stops a model file from converting; needs no GPU", "check model.onnx"),
    "inspect": (
        "show the inputs, outputs, profiles and report of an ONNX, plan or .t2e file",
        "inspect model.t2e --json",
        "inspect model.t2e --html page.html",
    ),
    "bench": ("measure latency and throughput", "bench model.t2e --shapes=x:8x3x64x64 --calls 1000"),
    "triton": ("write a model repository for Triton Inference Server", "triton model.t2e models --name resnet"),
    "cache": ("list or clear the cached engines", "cache", "cache clear"),
    "doctor": ("check the driver, the GPU and the libraries", "doctor", "doctor --full"),
}


@dataclasses.dataclass(frozen=True)
class Result:
    """What a command found, for programs and for people."""

    data: dict[str, Any]
    text: str
    status: int = 0


def _positive(text: str) -> float:
    if not 0 < float(text) < 2**40:
        raise ValueError(text)
    return float(text)


_positive.__name__ = "positive number"  # argparse shows this name.


def _parser() -> argparse.ArgumentParser:
    def epilog(examples: Sequence[str]) -> str:
        return "examples:\n" + "".join(f"  torch2engine {example}\n" for example in examples) + "\n" + _EXIT_HELP

    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    examples = [example for _, *examples in _COMMANDS.values() for example in examples]
    parser = argparse.ArgumentParser(
        "torch2engine", description="Verified TensorRT engines.", epilog=epilog(examples), **style
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (summary, *examples) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog(examples), **style)
        add = command.add_argument
        add("--json", action="store_true", help="print one JSON object")
        add("--verbose", action="store_true", help="log each stage, and TensorRT's messages")
        if name not in ("doctor", "cache"):
            add("file", nargs="?" if name == "build" else None)
        if name in ("build", "check", "bench"):
            add("--shapes", help="as for trtexec: name:1x3x224x224,other:1x8")
            add("--device", metavar="N", help="the GPU; default: the first")
        if name in ("build", "check"):
            for flag in BOUNDS:
                add(flag, action=InProfile, dest="bounds", default={}, metavar="SHAPES", help="a profile's shapes")
            add("--profile", type=int, default=0, metavar="N", help="which profile the shapes after it belong to")
            add("--workspace", type=_positive, metavar="MiB", help="the most scratch memory for one layer")
            add("--timeout", type=_positive, metavar="SECONDS", help="the time limit of a build")
            add("--max-loop-steps", type=int, default=1000, help="the bound on a loop that stops by itself")
            add("--max-items", type=int, help="the bound on sizes that depend on the data")
        if name in ("build", "check", "bench", "inspect"):
            aliases = ("--plugins", "--staticPlugins", "--dynamicPlugins")
            add(*aliases, action="append", default=[], metavar="LIBRARY", help="a plugin library; may be repeated")
        if name == "build":
            add("--time-budget", type=_positive, metavar="SECONDS", help="when to stop retrying")
            add("-o", "--output", help="the .t2e file to write")
            add("--no-verify", action="store_true", help="do not compare the engine with the model")
            add("--tolerance", type=_positive, help="the relative L2 error allowed for each output")
            precision: dict[str, Any] = {"dest": "precisions", "default": []}
            add("--precision", action="append", choices=PRECISIONS, help="default: the graph's own types", **precision)
            for short in ("fp16", "bf16", "int8", "fp8"):
                add(f"--{short}", action="append_const", const=short, help=f"--precision={short}", **precision)
            add("--best", action="append_const", const="best", help="int8+fp16 with samples, else fp16", **precision)
            add("--samples", action="append", metavar="NPZ", help="one call's inputs by name; may be repeated")
            add("--tune", action="store_true", help="time each rewrite for speed, and keep the best choice")
            add("--no-guards", action="store_true", help="do not test calls for bad indices, overflow or clipping")
            add("--no-cache", "--noBuilderCache", action="store_true", help="neither use nor fill the cache")
            trtexec.add_flags(command)
        if name == "inspect":
            add("--html", metavar="PAGE", help="also write a web page, with a picture of the model")
        if name == "triton":
            add("repository", help="the folder that the server is started on")
            add("--name", help="the model's name; default: the file's")
            add("--overwrite", action="store_true", help="replace a model of that name")
        if name == "cache":
            add("action", nargs="?", choices=["list", "clear"], default="list")
            add("--clear", action="store_true", help="the same as clear")
            add("--folder", help="a folder that was given as cache=")
        if name == "bench":
            add("--calls", type=int, help="how many calls to time; default: 200")
        if name == "doctor":
            add("--full", action="store_true", help="also convert and run small models, and print a table")
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    if words and words[0] not in _COMMANDS and any(word.startswith(("--onnx", "--loadEngine")) for word in words):
        words = ["build", *words]  # A trtexec command line, as it is.
    return _parser().parse_args(words, argparse.Namespace(notes=[]))


def tell(arguments: argparse.Namespace, notes: Sequence[str]) -> None:
    """Prints notes at once, before a long build, and keeps them for the JSON result."""
    arguments.notes += notes
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parse(words)
    logger, handler = logging.getLogger("torch2engine"), logging.StreamHandler()
    if arguments.verbose:
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            if arguments.command == "build":
                tell(arguments, trtexec.review(arguments, words))
            result: Result = importlib.import_module(f".{arguments.command}", __package__).run(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except errors.Error as error:
        kind = next(kind for kind in EXIT_CODES if isinstance(error, kind))
        data = {
            "error": kind.__name__,
            "message": str(error),
            "blockers": list(map(dataclasses.asdict, error.blockers)),
        }
        if not arguments.json:
            print(f"error: {error}", file=sys.stderr)
        result = Result(data, "", EXIT_CODES[kind])
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    if arguments.json or result.text:
        whole = {"ok": not result.status, **result.data, "notes": arguments.notes}
        print(json.dumps(whole, indent=1) if arguments.json else result.text)
    return result.status
