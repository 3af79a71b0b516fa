"""Times the whole call of each recipe of the manual on engines, in eager PyTorch and with torch.compile, in fp16.

    python -m benchmarks.recipes [NAME ...] [--small] [--json FILE] [--from-json FILE] [--page FILE]

Each conversion and each compilation has a process of its own. They prepare side by side, and are then timed one at a
time. `--small` runs tiny models, which needs no GPU. The exit status is 1 if a recipe fails or its result is wrong.
"""

import argparse
import contextlib
import json
import logging
import os
import statistics
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import torch

import torch2engine as t2e
from benchmarks.processes import in_turn
from benchmarks.profiling import profile
from benchmarks.recipe_programs import DEVICE, RECIPES

NAMES = {make.__name__: make for make in RECIPES}
OURS, COMPILED = "torch2engine", "torch.compile"
TOLERANCE, SECONDS, WARM_UP = 0.02, 0.5, 3


def milliseconds(call):
    """Each call ends with its result on the host, so nothing is left running."""
    times = []
    while len(times) < 2 or sum(times) < SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def relative_error(expected, actual):
    want, got = (np.asarray(each, np.float64) for each in (expected, actual))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want)) if want.shape == got.shape else float("inf")


def checked(expected, other, actual):
    """`other` is eager's result for another input. With random weights it can be near, so the result must be nearer."""
    error, apart = relative_error(expected, actual), relative_error(expected, other)
    return {"error": error, "error of another input": apart, "right": error < min(TOLERANCE, apart / 3)}


@contextlib.contextmanager
def peak_gpu_memory(row):
    """The driver's figure for this process and its children, as torch does not see TensorRT's memory."""
    import psutil
    import pynvml

    def watch():
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        while not finished.wait(0.25):
            family = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
            users = pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
            if used := sum(each.usedGpuMemory or 0 for each in users if each.pid in family):
                row["peak GB"] = max(row.get("peak GB", 0), used / 1e9)

    finished = threading.Event()
    torch.cuda.reset_peak_memory_stats()
    threading.Thread(target=watch, daemon=True).start()
    yield
    finished.set()
    row["torch's peak GB"] = torch.cuda.max_memory_reserved() / 1e9


def prepare(name, contender, arguments):
    log = logging.getLogger("torch2engine")
    if arguments.verbose:
        logging.basicConfig(format=f"%(asctime)s [{name}, {contender}] %(message).300s", datefmt="%M:%S", force=True)
        log.setLevel(logging.INFO)
    if hasattr(os, "nice") and name != "stable_diffusion":  # That takes longest, so it gets the cores first.
        os.nice(5)
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    recipe = NAMES[name](arguments.small)
    expected, other = map(recipe.call, recipe.inputs)
    log.info("The program runs.")
    row, start = {}, time.perf_counter()

    def call():
        return recipe.call(recipe.inputs[0])

    if contender == OURS:
        with peak_gpu_memory(row) if DEVICE == "cuda" else contextlib.nullcontext():
            engines = t2e.accelerate(recipe.target, recipe.run, cache=False, refittable=False)
    else:
        torch._inductor.config.compile_threads = arguments.threads
        recipe.compile()
        call()
        if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            raise RuntimeError("torch.compile has compiled nothing")
    row["seconds"] = time.perf_counter() - start
    row.update(checked(expected, other, [call() for _ in range(WARM_UP)][-1]))
    log.info("Ready: %s", row)

    def measure():
        row["ms"] = milliseconds(call)
        if contender == OURS:
            row.update({"profile": profile(call)} if arguments.verbose else {})
            row.update(report=engines.report.to_dict(), text=str(engines.report))
            engines.remove()
            row["eager ms"] = milliseconds(call)
        return row

    return measure


def setting():
    if DEVICE == "cpu":
        return {"torch": torch.__version__, "gpu": None}
    from benchmarks.speed import setting

    return setting()


def measure(arguments, start):
    names, run = arguments.names or NAMES, {"results": {}}
    jobs = {(name, each): (prepare, name, each, arguments) for name in names for each in arguments.contenders}
    for (name, contender), row in in_turn(jobs, arguments.limit, since=start):
        run["setting"] = run.get("setting") or {**setting(), "small": arguments.small}
        run["results"].setdefault(name, {})[contender] = row
        Path(arguments.json).write_text(json.dumps(run, indent=1), encoding="utf-8")
        figures = ", ".join(f"{key} {value:.3g}" for key, value in row.items() if isinstance(value, float))
        print(f"{name}, {contender}: {row.get('traceback') or row.get('failed') or figures}", flush=True)
        if "text" in row:
            print(row["text"], flush=True)
    return run


def speed_ups(results):
    """Over each peer, for the recipes that both ran with the right result."""
    ours = {name: row[OURS] for name, row in results.items() if row.get(OURS, {}).get("right")}
    theirs = {name: results[name].get(COMPILED, {}) for name in ours}
    return {
        "eager PyTorch": [row["eager ms"] / row["ms"] for row in ours.values()],
        "`torch.compile`": [row["ms"] / ours[name]["ms"] for name, row in theirs.items() if row.get("right")],
    }


def summary(results):
    return " ".join(
        f"By geometric mean over {len(ratios)} of the {len(NAMES)} recipes, the call is "
        f"{statistics.geometric_mean(ratios):.2f} times as fast as with {peer}, and {min(ratios):.2f} times at worst."
        for peer, ratios in speed_ups(results).items()
        if ratios
    )


def table(results):
    def shown(row, key, form=None):
        return format(row[key], form or (".0f" if row[key] >= 100 else ".3g")) if key in row else ""

    def outcome(row):
        if "failed" in row:
            return "failed" if "traceback" in row else row["failed"]
        return shown(row, "ms") + " (wrong)" * (row.get("right") is False)

    head = ["program", "eager, ms", "`torch.compile`, ms", "engines, ms", "error", "`accelerate`, s", "peak, GB"]
    lines = [head, ["---"] * len(head)]
    for name in (name for name in NAMES if name in results):
        ours, theirs = (results[name].get(each, {}) for each in (OURS, COMPILED))
        times = [shown(ours, "eager ms"), outcome(theirs), outcome(ours)]
        costs = [shown(ours, "seconds", ".0f"), shown(ours, "peak GB", ".1f")]
        lines.append([RECIPES[NAMES[name]], *times, shown(ours, "error", ".0e"), *costs])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def page(setting, results):
    machine = f"an {setting['gpu']} with TensorRT {setting['tensorrt']}" if setting["gpu"] else "a CPU"
    paragraphs = [
        "# Speed of the recipes",
        "`python -m benchmarks.recipes --page docs/recipe-speed.md` times the whole call of each "
        "[recipe](recipes.md), with its tokenizer, image processing and Python code, and writes this page. "
        f"The models are {'tiny' if setting['small'] else 'at full size'}, in float16, with seeded random weights. "
        "`accelerate` gets `refittable=False`, which shortens its builds. "
        "The timed input is one that `run` did not show. `torch.compile` compiles for just that input, with "
        f'`mode="reduce-overhead"` except for Emformer. A time is the median of {SECONDS:g} s of calls, after a '
        f"warm-up. The error is the relative L2 distance from eager's result. It must be under {TOLERANCE:g}, and "
        "under a third of the distance to eager's result for another input.",
        f"Measured on {machine} and torch {setting['torch']}. All conversions and compilations ran at once and shared "
        "the cores, which lengthens `accelerate`'s time. The peak is the GPU memory of its process and its builders, "
        "the model included.",
        summary(results),
    ]
    return "\n\n".join([*(textwrap.fill(each, 120, break_on_hyphens=False) for each in paragraphs), table(results)])


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--contenders", nargs="+", choices=[OURS, COMPILED], default=[OURS, COMPILED])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--limit", type=int, default=1200, help="seconds for preparing")
    parser.add_argument("--threads", type=int, default=4, help="for each process")
    parser.add_argument("--verbose", action="store_true", help="log the stages, and keep a profile of each call")
    parser.add_argument("--json", default="recipes.json", help="where to write the results")
    parser.add_argument("--from-json", help="earlier results to use instead of running")
    parser.add_argument("--page", help="where to write the Markdown page")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown recipes: {' '.join(unknown)}")
    run = json.loads(Path(arguments.from_json).read_bytes()) if arguments.from_json else measure(arguments, start)
    print(table(run["results"]), summary(run["results"]), sep="\n")
    if arguments.page:
        Path(arguments.page).write_text(page(run["setting"], run["results"]) + "\n", encoding="utf-8")
    return int(not all(row[OURS].get("right") for row in run["results"].values() if OURS in row))


if __name__ == "__main__":
    sys.exit(main())
