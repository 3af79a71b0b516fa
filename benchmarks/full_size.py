"""Converts the full-size models of tests/cases/full_size.py in fp16, several at a time, and times each conversion.

    python -m benchmarks.full_size [NAME ...] [--jobs N] [--plain] [--json FILE] [--page FILE]

Each model is on the CPU, and is converted from its first two calls with the cache off. The third call has new values
and a new size, and is compared with PyTorch in float32. `--plain` then times the plain pipeline in the same way:
torch.onnx.export of the model in float16 with static shapes, TensorRT's defaults, and a first run.
On a GPU, once all have converted, the third call is timed beside eager PyTorch, one model at a time.
The exit status is 1 if a result is wrong, or a model is refused or unfinished.
"""

import argparse
import contextlib
import copy
import json
import logging
import os
import statistics
import sys
import tempfile
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch2engine as t2e
from benchmarks import tables
from benchmarks.processes import PROCESSES
from benchmarks.speed import milliseconds, setting
from benchmarks.sweep import leaves
from tests.cases.full_size import CASES
from torch2engine._build.builder.choice import choose_variant

TOLERANCE = 1e-2
# These return the top k of nearly equal scores, so float32's own rounding changes the rows' order and a few of them.
RANKED = ("dfine", "grounding_dino", "superpoint")
MOST_LOST_ROWS = 0.1
WARM_UP, TIMING_LIMIT = 20, 120
STAGES = ("describe", "export", "simplify", "rewrite", "precision", "build", "verify", "measure")


def called(model, call):
    return model(**call) if isinstance(call, Mapping) else model(*call)


def moved(call, device, dtype=None):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), call)


def relative_error(want, got):
    """The relative L2 error of floats, or the share of integers that differ."""
    if want.dtype.kind != "f":
        return np.count_nonzero(want != got) / max(want.size, 1)
    usual = np.abs(want) < 1e30  # Masks hold infinities, or the most negative number.
    error = np.linalg.norm(got[usual] - want[usual]) / max(np.linalg.norm(want[usual]), 1e-12)
    return error if np.allclose(want[~usual], got[~usual], equal_nan=True) and not np.isnan(error) else np.inf


def unmatched_rows(want, got):
    """The share of rows for which the other side has none within the tolerance, in any place."""
    arrays = (torch.from_numpy(each).double().nan_to_num(0, 0, 0) for each in (want, got))
    first, second = (each.flatten(0, -3) if each.dim() > 2 else each[..., None] for each in arrays)
    return (torch.cdist(first, second).amin(-1) > TOLERANCE * first.norm(dim=-1)).double().mean().item()


def compare(expected, actual, is_ranked):
    """The outputs' largest error. For ranked outputs whose order differs, the largest share of lost rows instead."""
    expected, actual = leaves(expected), leaves(actual)
    if {name: each.shape for name, each in expected.items()} != {name: each.shape for name, each in actual.items()}:
        return {"error": float("inf")}
    errors = {name: relative_error(want, actual[name]) for name, want in expected.items()}
    reordered = [name for name, error in errors.items() if is_ranked and error > TOLERANCE]
    lost = {"lost rows": max(unmatched_rows(expected[name], actual[name]) for name in reordered)} if reordered else {}
    return {"error": float(max(error for name, error in errors.items() if name not in reordered)), **lost}


def ours(name, model, calls):
    os.environ["TORCH2ENGINE_KEEP_SLOW_ENGINES"] = "1"  # It is the engine that must be right.
    start = time.perf_counter()
    try:
        fast = t2e.convert(model, samples=calls[:2], precision="fp16", cache=False)
    except t2e.Error as error:
        return {"outcome": "refused", "seconds": time.perf_counter() - start, "detail": str(error)}
    seconds, report = time.perf_counter() - start, fast.report
    torch.backends.cudnn.allow_tf32 = False
    third = moved(calls[2], fast.device)
    try:
        with torch.no_grad():
            found = compare(called(model.to(fast.device), third), called(fast, third), name in RANKED)
    except t2e.InputError as refusal:
        return {"outcome": "third call refused", "seconds": seconds, "detail": str(refusal), "report": report.to_dict()}
    is_right = found["error"] <= TOLERANCE and found.get("lost rows", 0) <= MOST_LOST_ROWS
    outcome = "wrong" if not is_right else "partial" if report.left_in_torch else "one engine"
    timer = timer_of(model, fast, third) if fast.device.type == "cuda" else None
    return {"outcome": outcome, "seconds": seconds, **found, "report": report.to_dict(), "timer": timer}


def timer_of(model, fast, call):
    """Warms up the engine and eager PyTorch, which runs in float32 and, if it can, in float16."""
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = True
    runs = {"torch2engine": (fast, call), "float32": (model, call)}
    half = copy.deepcopy(model).half(), moved(call, fast.device, torch.half)
    with contextlib.suppress(RuntimeError):
        called(*half)
        runs["float16"] = half
    called(model, call)
    for _ in range(WARM_UP):
        called(fast, call)
    return lambda: {"ms": {name: milliseconds(called, [run]) for name, run in runs.items()}}


class _TensorsOnly(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors):
        supply = iter(tensors)
        return tuple(_tensors(called(self.model, tree_map_only(torch.Tensor, lambda _: next(supply), self.call))))


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def plain(name, model, calls):
    start, call = time.perf_counter(), moved(calls[1], "cuda", torch.half)
    trt = choose_variant(0).load()
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        wrapped = _TensorsOnly(model.to("cuda", torch.half), call).eval()
        torch.onnx.export(wrapped, tuple(_tensors(call)), f"{folder}/model.onnx", verbose=False)
        if not parser.parse_from_file(f"{folder}/model.onnx"):
            raise RuntimeError(parser.get_error(0).desc())
        plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        raise RuntimeError("TensorRT did not build the engine")
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context, stream = engine.create_execution_context(), torch.cuda.Stream()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    buffers = [torch.zeros(tuple(engine.get_tensor_shape(name)), dtype=torch.int64, device="cuda") for name in names]
    torch.cuda.synchronize()
    bound = [context.set_tensor_address(name, each.data_ptr()) for name, each in zip(names, buffers, strict=True)]
    if not all(bound) or not context.execute_async_v3(stream.cuda_stream):
        raise RuntimeError("TensorRT did not run the engine")
    stream.synchronize()
    return {"outcome": "ran", "seconds": time.perf_counter() - start}


def work(pipe, pipeline, name, arguments):
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, os.cpu_count() // arguments.jobs))
    if arguments.verbose:
        logging.basicConfig(format=f"%(asctime)s [{name}] %(message)s", datefmt="%M:%S", stream=sys.stderr)
        logging.getLogger("torch2engine").setLevel(logging.INFO)
    try:
        model, calls = CASES[name]()
        pipe.send("started")
        result = pipeline(name, model, calls)
        timer = result.pop("timer", None)
        pipe.send({**result, "waits": bool(timer)})
        if timer and pipe.recv():
            pipe.send(timer())
    except Exception as error:
        pipe.send({"outcome": "failed", "detail": f"{type(error).__name__}: {error}"})


def in_a_process(pipeline, name, arguments):
    """The result, and a function that gives the times of its call and ends the process."""
    mine, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=work, args=(theirs, pipeline, name, arguments))
    process.start()
    theirs.close()
    try:
        if (result := mine.recv()) == "started":
            result = (
                mine.recv() if mine.poll(arguments.limit) else {"outcome": "unfinished", "seconds": arguments.limit}
            )
    except EOFError:
        result = {"outcome": "failed", "detail": "its process crashed"}
    if not (waits := result.pop("waits", False)):
        process.kill()

    def times():
        try:
            mine.send("go")
            return mine.recv() if mine.poll(TIMING_LIMIT) else {"outcome": "unfinished"}
        except (EOFError, OSError):
            return {"outcome": "failed", "detail": "its process crashed"}
        finally:
            process.kill()

    report = result.get("report", {})
    stages = " ".join(f"{stage} {seconds:.0f}" for stage, seconds in report.get("seconds", {}).items())
    print(
        f"{name:20}{pipeline.__name__:6}{result['outcome']:11}{result.get('seconds', 0):5.0f} s  "
        f"fp16 {report.get('reduced_share') or 0:4.0%}  error {result.get('error', 0):.0e}  "
        f"lost rows {result.get('lost rows', 0):.1%}  {stages}"
        f"{result.get('detail', ''):.160}".replace("\n", " "),
        flush=True,
    )
    return name, result, times if waits else dict


def summary(results):
    mine = [row["ours"] for row in results.values()]
    reduced = sum(r["outcome"] == "one engine" and (r["report"]["reduced_share"] or 0) >= 0.8 for r in mine)
    seconds = [r["seconds"] for r in mine if "seconds" in r]
    slowest = max((r["seconds"] for r in mine if "report" in r), default=0)
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in Counter(r["outcome"] for r in mine).most_common())
    lines = [
        f"Of {len(mine)} models: {outcomes}. {reduced} are one engine with at least 80% of their FLOPs in fp16.",
        f"Conversion takes {statistics.median(seconds):.0f} s at the median, and {slowest:.0f} s for the slowest "
        "that finished.",
    ]
    both = [
        row for row in results.values() if row.get("plain", {}).get("outcome") == "ran" and "seconds" in row["ours"]
    ]
    if both:
        ratio = statistics.median(row["ours"]["seconds"] / row["plain"]["seconds"] for row in both)
        lines.append(f"On the {len(both)} models that the plain pipeline runs, the median ratio to it is {ratio:.1f}.")
    return "\n".join(lines)


def page(setting, results, later):
    introduction = (
        "# Conversion time\n\n"
        "`make full-size` converts 22 models at their published sizes, with seeded random weights. Each is on the CPU, "
        'and gets `convert(model, samples=two_calls, precision="fp16", cache=False)`. A third call, with new values '
        f"and a new size, must then be within {TOLERANCE:g} of PyTorch in float32, by the benchmark's own comparison. "
        "Where a model returns the top k of nearly equal scores, rows may come in any order, and up to "
        f"{MOST_LOST_ROWS:.0%} may lack a partner. The plain pipeline is `torch.onnx.export` of `model.half()` with "
        "static shapes, TensorRT's defaults and a first run, with no verification.\n\n"
        f"Measured on an {setting['gpu']} with TensorRT {setting['tensorrt']} and torch {setting['torch']}, "
        f"{setting['jobs']} conversions at a time on {setting['cores']} cores. Times are in seconds. `build` includes "
        "compiling the general kernels, and `verify` those for each shape. "
        "`python -m benchmarks.full_size --from-json full-size.json --page docs/conversion-time.md` writes this page."
    )
    for run in later:
        names = " and ".join(sorted(run["results"]))
        introduction += (
            f" The conversions of {names} are from a later run of just those, on an {run['setting']['gpu']}."
        )
    paragraphs = [textwrap.fill(each, 120, break_on_hyphens=False) for each in introduction.split("\n\n")]
    return "\n\n".join([*paragraphs, summary(results), table(results)]) + "\n"


def table(results):
    head = ["model", "outcome", "FLOPs in fp16", "error", "attempts", "total", *STAGES, "plain"]
    lines = [f"| {' | '.join(head)} |", "|---" * len(head) + "|"]
    for name in (name for name in CASES if name in results):
        mine, theirs = results[name]["ours"], results[name].get("plain", {"outcome": ""})
        report = mine.get("report", {})
        share = f" ({report['engine_share']:.2f})" if mine["outcome"] == "partial" else ""
        cells = [
            name,
            mine["outcome"] + share,
            f"{report.get('reduced_share') or 0:.0%}",
            f"{mine.get('error', 0):.0e}",
        ]
        cells[-1] += f", {mine['lost rows']:.1%} of rows lost" if "lost rows" in mine else ""
        cells += [str(len(report.get("attempts", ()))), f"{mine.get('seconds', 0):.0f}"]
        cells += [f"{report.get('seconds', {}).get(stage, 0):.0f}" for stage in STAGES]
        if not report:
            cells[2:] = [""] * len(cells[2:])
        cells += [f"{theirs['seconds']:.0f}" if theirs["outcome"] == "ran" else theirs["outcome"]]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def speed_table(results):
    rows, ratios = [], []
    for name in (name for name in CASES if name in results):
        mine = results[name]["ours"]
        if not (times := mine.get("ms")):
            rows.append([name, "", "", "", mine["outcome"]])
            continue
        ratios.append(min(ms for each, ms in times.items() if each != "torch2engine") / times["torch2engine"])
        cells = [f"{times[each]:.2f}" if each in times else "" for each in ("float32", "float16", "torch2engine")]
        rows.append([name, *cells, f"{ratios[-1]:.2f}"])
    rows += [["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}"]] if ratios else []
    return tables.markdown(["model", "eager, float32", "eager, float16", "torch2engine", "speed-up"], rows)


def measure(arguments):
    facts = {**(setting() if torch.cuda.is_available() else {}), "jobs": arguments.jobs, "cores": os.cpu_count()}
    run = {"setting": facts, "results": {}}
    with ThreadPoolExecutor(arguments.jobs) as pool:  # One queue for both, so that the machine stays evenly loaded.
        pipelines = [ours, plain] if arguments.plain else [ours]
        names = arguments.names or CASES
        jobs = {pool.submit(in_a_process, each, name, arguments): each for each in pipelines for name in names}
        for job in as_completed(jobs):
            name, result, _ = job.result()
            run["results"].setdefault(name, {})[jobs[job].__name__] = result
            tables.save(arguments.json, run)
    for _, result, times in (job.result() for job in jobs):
        result.update(times())
        tables.save(arguments.json, run)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--jobs", type=int, default=11)
    parser.add_argument("--plain", action="store_true", help="time the plain pipeline too; needs a GPU")
    parser.add_argument("--limit", type=int, default=600, help="seconds for one model")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--json", default="full-size.json", help="where to write the results")
    parser.add_argument("--from-json", nargs="+", help="earlier results to use instead of running; later files win")
    parser.add_argument("--page", help="where to write the Markdown page")
    parser.add_argument("--speed-page", help="the page whose table of the calls' times to replace")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"unknown models: {' '.join(unknown)}")
    run, *later = [json.loads(Path(path).read_bytes()) for path in arguments.from_json or ()] or [measure(arguments)]
    again = {name: row for each in later for name, row in each["results"].items()}
    results = {name: {**row, **again.get(name, {})} for name, row in run["results"].items()}
    print(summary(results))
    if "gpu" in run["setting"]:
        tables.show("full-size", speed_table(results), run["setting"], arguments.speed_page)
    if arguments.page:
        Path(arguments.page).write_text(page(run["setting"], results, later), encoding="utf-8")
    return int(any(row["ours"]["outcome"] not in ("one engine", "partial") for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
