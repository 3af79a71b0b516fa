"""Recording a program's calls, converting the largest parts that convert, and installing their engines."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..._core.options import Options
from ..._core.progress import progress_display
from ..._core.report.program_report import PartReport, ProgramReport
from ..._core.warn import warn
from ..._runtime.pytorch.interception import Site
from ..._runtime.pytorch.model_state import undecorated
from ..._runtime.pytorch.timing import is_too_slow
from ...errors import ExportError, InputError, VerificationError
from .engines import Engines
from .results import Leaves, compare_results, leaves_of, repeatable, seeded
from .search import ProgramSearch
from .target import modules_of
from .timing import Times, timed

_FROM_THE_RUN = ("dynamic_axes", "profiles")
_ACCUMULATION = 10  # A program's result may be off by this many times one part's tolerance, as errors add up.
_MOST_TOKENS = 2**20


def accelerate(target: Any, run: Callable[[], Any], *, max_tokens: int | None = None, **options: Any) -> Engines:
    """Makes a whole program run on engines, with no change to its code.

        engines = accelerate(pipe, lambda: (pipe(smallest), pipe(largest)), precision="fp16")
        pipe(other)  # Now on engines.

    It records the calls that `run` makes to the modules in `target`. It converts the largest methods that it can,
    verifies them, and installs their engines in place. Later, a call that no engine covers runs in PyTorch, with a
    warning. If `run` raises, or nothing converts, the target stays as it was.

    Args:
        target: A module, or any object or container that holds modules, such as a diffusers or transformers pipeline.
        run: A function without arguments that uses the target as you will, in eval mode and without gradients. Show it
            the smallest and the largest sizes, because an axis that never varies here is fixed. It is called about ten
            times, and its result is compared before and after.
        max_tokens: For a transformers model's `generate`, the most tokens in a sequence, if `run` shows fewer.
        options: Those of `convert`, except `samples`, `dynamic_axes` and `profiles`. `refittable` is on by default.
            A `verify` function gets the two results of `run`.

    Returns:
        The `Engines`, with which you can read the `report`, `save` them or `remove` them.
    """
    start, chosen = time.perf_counter(), _options(options)
    modules_of(target)
    if max_tokens is not None and (type(max_tokens) is not int or not 0 < max_tokens <= _MOST_TOKENS):
        raise InputError(f"max_tokens={max_tokens!r} is not allowed. It must be None, or from 1 to {_MOST_TOKENS}.")
    if not callable(run):
        raise InputError(f"run must be a function without arguments, such as lambda: pipe('a cat'), not {run!r:.80}.")
    with progress_display(chosen.progress) as display:
        with display.showing(stage="Running the program"), undecorated():
            run()  # Many programs set themselves up at their first call.
            first = seeded(run)
            expected = first if callable(chosen.verify) else (leaves_of(first), leaves_of(seeded(run)))
        search = ProgramSearch(modules_of(target), run, chosen, display)
        search.add_generation(max_tokens)
        search.search()
        if not search.parts or (chosen.fallback == "error" and search.failures):
            raise search.error()
        sites = {site: search.modules[site.path] for site in search.parts}
        with display.showing(stage="Measuring speed"):
            with undecorated():
                before = timed(run, sites)
            engines = Engines(search.modules, search.parts)
            try:
                outcome = _compare(expected, seeded(run), engines, chosen)
                after = _time_and_drop_useless(run, sites, engines, before, search.left)
            except BaseException:
                engines.remove()
                raise
    engines._report = _report(engines, before, after, search.left, outcome, time.perf_counter() - start)
    _warn(engines, chosen)
    return engines


def _options(given: Mapping[str, Any]) -> Options:
    known = [name for name in Options.names() if name not in _FROM_THE_RUN]
    if odd := [name for name in given if name not in known]:
        raise InputError(f"accelerate does not take {odd[0]!r}, as `run` shows it the calls. Its options are {known}.")
    refittable = given.get("refittable")
    return Options(**{"fallback": "torch", "cache": True, **given, "refittable": refittable is None or refittable})


def _compare(expected: Any, result: Any, engines: Engines, options: Options) -> str:
    """Says how `run`'s result compares. A difference is an error, unless rounding may have changed a choice."""
    modules = engines._converted
    if callable(options.verify):
        if not options.verify(expected, result):
            raise VerificationError("Each part converted, but the verify function refused the result of `run`.")
        return "accepted by the verify function"
    if not options.verify:
        return "not compared, as verify=False"
    if any(module._program.is_random for module in modules):
        return "not compared, as an engine draws random numbers of its own"
    tolerance = _ACCUMULATION * max(module.report.tolerance or 0 for module in modules)
    steady: Leaves = repeatable(expected[0], expected[1], tolerance)
    if not steady:
        return "not compared, as `run` returns nothing that is the same in two runs"
    error, problem = compare_results(steady, leaves_of(result), tolerance)
    if not problem:
        return f"the same as before: error {error:.1e}, tolerance {tolerance:g}"
    is_exact = options.precision == "fp32" or (options.precision is None and modules[0].backend != "tensorrt")
    if is_exact and all(module.report.precision == "float32" for module in modules):
        raise VerificationError(
            f"Each part converted, but `run` then returns something else: {problem} The program is "
            "unchanged. If rounding has only changed a choice between near ties, as of the best token, pass "
            "a verify function that compares two results."
        )
    message = f"differs from before, though each part is within its tolerance: {problem} Try precision='fp32'."
    warn(f"The result of `run` {message}")
    return message


def _time_and_drop_useless(
    run: Callable[[], Any], sites: Mapping[Site, nn.Module], engines: Engines, before: Times, left: list[dict[str, str]]
) -> Times:
    on_gpu = [site for site, part in engines._parts.items() if part.modules[0].backend == "tensorrt"]
    for _ in range(2 if on_gpu else 0):  # Kernels are compiled, and then CUDA graphs captured.
        run()
    after = timed(run, sites)
    for site, part in list(engines._parts.items()):
        missed = [reason for dispatcher in part.dispatchers for reason in dispatcher.missed]
        if missed and not any(each.served for each in part.dispatchers):  # As where each call brings a new callback.
            engines._drop(site)
            left.append(
                {"submodule": str(site), "reason": f"No call in a later run could use its engine, as {missed[0]}."}
            )
    for site in (site for site in on_gpu if site in engines._parts):
        theirs, ours = (1000 * each.parts[site] / max(after.calls[site], 1) for each in (before, after))
        if is_too_slow(ours, theirs, engines._parts[site].modules[0].device):
            engines._drop(site)
            reason = f"Its engine is slower: {ours:.3g} ms a call against {theirs:.3g}."
            left.append({"submodule": str(site), "reason": reason})
    if not engines._parts:
        raise ExportError(f"No engine is of use to the program, so it is unchanged. {left[-1]['reason']}")
    return after if len(engines._parts) == len(sites) else timed(run, sites)


def _report(
    engines: Engines, before: Times, after: Times, left: list[dict[str, str]], outcome: str, seconds: float
) -> ProgramReport:
    parts = []
    for site, part in engines._parts.items():
        for dispatcher in part.dispatchers:
            reasons = (f"Some of `run`'s calls, as {reason}." for reason in dispatcher.missed)
            left += [{"submodule": str(site), "reason": reason} for reason in reasons]
            dispatcher.missed.clear()
        shares = (each.parts[site] / each.watched for each in (before, after))
        milliseconds = (1000 * each.parts[site] for each in (before, after))
        reports = [module.report for module in part.modules]
        parts.append(PartReport(str(site), before.calls[site], *shares, *milliseconds, reports))  # type: ignore[call-arg,arg-type]
    times = {"before": 1000 * before.seconds, "after": 1000 * after.seconds}
    module = engines._converted[0]
    return ProgramReport(parts, left, times, module.report.verified_on or module.backend, outcome, seconds)


def _warn(engines: Engines, options: Options) -> None:
    module = engines._converted[0]
    if module.backend == "onnxruntime" and options.backend == "auto":
        message = "No GPU was found, so calls run the graphs on ONNX Runtime's CPU provider."
        warn(message)
