"""The top of the page: what runs where, how much faster, how close to the original, and what to do next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...storage.source_paths import relative
from ..failure_report import FailureReport
from ..program_report import ProgramReport
from ..report import Report
from ..snapshot import Snapshot

_ON_CPU = "ONNX Runtime (CPU)"
_TIMES = "\N{MULTIPLICATION SIGN}"
_FAILURES = {
    "ExportError": ("The model could not be exported to ONNX", "Change the code that the message names."),
    "BuildError": ("TensorRT could not build the model", "Run `torch2engine doctor`, and read the attempts below."),
    "VerificationError": ("The result could not be shown to match the original", "Read the attempts below."),
    "EnvironmentProblem": ("A library, driver or GPU is missing or failed", "Run `torch2engine doctor`."),
}


@dataclass(frozen=True)
class Figure:
    title: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Verdict:
    """`status` is "whole", "partial", "failed" or "file", and `label` says it in words."""

    status: str
    label: str
    sentence: str
    next_step: str
    figures: Sequence[Figure] = ()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def scientific(number: float) -> str:
    mantissa, _, exponent = f"{number:.1e}".partition("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}" if number and exponent else f"{number:g}"


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return ">99%" if 0.995 <= share < 1 - 1e-9 else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def tolerance_of(report: Report, output: str) -> float:
    return (report.tolerances or {}).get(output, report.tolerance or 0)


def _speed(speedup: float) -> str:
    return f"is {speedup:.2f} times as fast as" if speedup >= 1 else f"takes {1 / speedup:.2f} times as long as"


def _is_too_slow(report: Report) -> bool:
    return not report.engine_share and (report.speedup or 1) < 1


def _first_remedy(left: Sequence[Mapping[str, str]]) -> str:
    if (first := next((each for each in left if each.get("remedy")), None)) is None:
        return "To put more on engines, start from the reasons below." * bool(left)
    place = relative(first["location"]) if first.get("location") else "its blocker below"
    return f"To convert {first['submodule'] or 'forward'} too, look at {place}. {first['remedy']}"


def conversion_verdict(report: Report, snapshots: Sequence[Snapshot]) -> Verdict:
    backend, graphs = snapshots[0].backend if snapshots else "", sum(len(each.graphs) for each in snapshots)
    is_partial = bool(report.left_in_torch) or report.engine_share < 1
    on_cpu = backend == "onnxruntime"
    noun = "TensorRT engine" if report.built_with else "ONNX graph"
    engines = count(graphs, noun) if graphs else f"{noun}s"
    precision = "" if report.precision == "precision unknown" else f" in {report.precision}"
    has_all = any(graph.path == "" for each in snapshots for graph in each.graphs)
    subject = f"{percent(report.engine_share)} of the model's work" if report.engine_share < 1 else "The whole model"
    if report.left_in_torch and percent(report.engine_share) == "100%" and not has_all:  # The rest has no FLOPs.
        subject = "Every matmul and convolution"
    where = f"{subject} {'runs on' if backend == 'tensorrt' else 'was converted to'} {engines}{precision}"
    if _is_too_slow(report):
        where = f"The model was converted to {engines}{precision}, but its calls run in PyTorch"
    elif is_partial:
        names = list(dict.fromkeys(each["submodule"] or "forward" for each in report.left_in_torch))
        stays = f"code in {' and '.join(names)} stays" if 0 < len(names) < 3 else "the rest stays"
        where += f", and {'calls that take another branch stay' if has_all else stays} in PyTorch"
    where += ". Here its calls run on ONNX Runtime, on the CPU" * on_cpu

    if report.speedup:
        fast = f"{'The engine' if _is_too_slow(report) else 'It'} {_speed(report.speedup)} PyTorch on the example"
        times = report.milliseconds
        note = f"{times['converted']:.3g} ms, from {times['PyTorch']:.3g} ms" if times else "on the example"
        speed = Figure("Speed-up", f"{report.speedup:.2f}{_TIMES}", note)
    else:
        lacks_gpu = report.verified_on == _ON_CPU or on_cpu
        fast = "Its speed was not measured"
        speed = Figure("Speed-up", "not measured", "timing takes a GPU" if lacks_gpu else "no original was timed")

    if report.verified_on and report.errors:
        worst = max(report.errors, key=lambda name: report.errors[name] / (tolerance_of(report, name) or 1))
        error, tolerance = scientific(report.errors[worst]), scientific(tolerance_of(report, worst))
        close = f"its relative error against {report.verified_against} is {error}, with {tolerance} allowed"
        accuracy = Figure("Relative error", error, f"tolerance {tolerance}")
    else:
        close = "its results were " + ("verified" if report.verified_on else "not verified")
        accuracy = Figure("Relative error", "no outputs" if report.verified_on else "not verified")

    reduced = f" for {percent(report.reduced_share)} of the FLOPs" if report.reduced_share else ""
    share = percent(report.engine_share)
    taken = f"{sum(report.seconds.values()):.1f} s" if report.seconds else "not recorded"
    attempts = "from the cache" if report.from_cache else count(len(report.attempts), "attempt") * bool(report.attempts)
    figures = [
        Figure("Work in engines" if report.built_with else "Work converted", share, report.precision + reduced),
        speed,
        accuracy,
        Figure("Conversion time", taken, attempts),
    ]
    label = "Partly converted" if is_partial else "Converted"
    step = _next_step(report, on_cpu, any(each.is_loaded for each in snapshots))
    return Verdict("partial" if is_partial else "whole", label, f"{where}. {fast}, and {close}.", step, figures)


def _next_step(report: Report, on_cpu: bool, is_saved: bool) -> str:
    if _is_too_slow(report):
        return 'Find the slow layers with `profile()`. To use the engine as it is, convert with `fallback="error"`.'
    if report.left_in_torch:
        return _first_remedy(report.left_in_torch)
    if not report.verified_on:
        return "Convert the model with `verify=True` before you rely on it."
    if report.speedup is not None and report.speedup < 1:
        return "Find the slow layers in the picture, or with `profile()`. Leave those in PyTorch, or change them."
    if report.reduced_share == 0:
        return "No layer could run in the precision that you asked for. The reasons are under Details."
    if on_cpu or report.verified_on == _ON_CPU:
        return "Convert it on a GPU, to time and verify the engine itself."
    if report.precision == "float32" and report.reduced_share is None:
        return 'For more speed, convert it with `precision="fp16"`.'
    return "It is ready to serve." if is_saved else 'Keep it with `save("model.t2e")`.'


def program_verdict(report: ProgramReport) -> Verdict:
    engines = [each for part in report.parts for each in part.engines]
    before, after = report.milliseconds["before"], report.milliseconds["after"]
    on_cpu = report.measured_on in (_ON_CPU, "onnxruntime")
    verb = "" if report.result.startswith("differs") else "was "
    sentence = (
        f"{count(len(report.parts), 'part')} of the program, which took {percent(report.engine_share)} of its time, "
        f"now run{'s' * (len(report.parts) == 1)} on {'ONNX Runtime, on the CPU' if on_cpu else 'TensorRT'}. "
        f"It {_speed(report.speedup)} before, and its result {verb}{relative(report.result).rstrip('.')}."
    )
    if not verb:
        step = 'Accelerate it with `precision="fp32"`, or pass a `verify` function that accepts such results.'
    elif report.missed:
        step = "Some calls fitted no engine, and ran in PyTorch. Make such calls in `run` too, and accelerate again."
    elif on_cpu:
        step = _first_remedy([each for each in report.left_in_torch if each.get("remedy")])
        step = step or "Accelerate it on a GPU, to time and verify the engines themselves."
    else:
        step = _first_remedy(report.left_in_torch) or 'Keep the engines with `save("program.t2e")`.'
    figures = [
        Figure("On engines", percent(report.engine_share), f"of the time before, in {count(len(engines), 'engine')}"),
        Figure("Speed-up", f"{report.speedup:.2f}{_TIMES}", f"{after:.4g} ms, from {before:.4g} ms"),
        Figure(
            "Missed calls", f"{sum(each['calls'] for each in report.missed):,}", "fitted no engine, and ran in PyTorch"
        ),
        Figure("Conversion time", f"{report.seconds:.1f} s"),
    ]
    is_partial = bool(report.left_in_torch or report.missed or not verb)
    label = "Partly accelerated" if is_partial else "Accelerated"
    return Verdict("partial" if is_partial else "whole", label, sentence, step, figures)


def failure_verdict(report: FailureReport) -> Verdict:
    what, step = _FAILURES.get(report.error, ("The request was refused", "The message below says what to do."))
    sentence = f"{what}, so nothing runs on an engine."
    if report.blockers:
        first = report.blockers[0]
        place = f" in {first.submodule}" * bool(first.submodule)
        place += f" at {relative(first.location)}" * bool(first.location)
        others = f", and {len(report.blockers) - 1} more" * (len(report.blockers) > 1)
        sentence, step = f"{what}, because of {first.operator}{place}{others}. Nothing runs on an engine.", first.remedy
    figures = [
        Figure("Error", report.error),
        Figure("Blockers", str(len(report.blockers)) if report.blockers else "none named"),
        Figure("Attempts", str(len(report.attempts))),
        Figure("Time taken", f"{sum(report.seconds.values()):.1f} s"),
    ]
    return Verdict("failed", "Not converted", sentence, step, figures if report.seconds else ())


def file_verdict(nodes: int, opset: int, weight_bytes: int) -> Verdict:
    return Verdict(
        "file",
        "ONNX file",
        f"This is an ONNX graph of {count(nodes, 'node')}. It has no engine yet, so nothing was timed or verified.",
        "`torch2engine check` lists what would stop a build, and `torch2engine build` makes the engine.",
        [Figure("Nodes", f"{nodes:,}"), Figure("Opset", str(opset)), Figure("Weights", f"{weight_bytes / 1e6:.3g} MB")],
    )
