"""Times whole programs before and after `accelerate`, in fp16, at full size and with random weights. Needs a GPU.

    python -m benchmarks.programs [NAME ...] [--compile] [--json FILE] [--page FILE]

The programs are converted side by side, each in a process of its own, and then timed one at a time, on inputs that
`run` did not show. `--compile` also times `generate` with its compiled static cache. Beside the JSON file, each
process writes a log of its stages and a profile. `--tiny` tries all this with small models, and needs no GPU.
The exit status is 1 if a program fails, or its result is wrong.
"""

import argparse
import copy
import functools
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

import torch2engine as t2e
from benchmarks.processes import in_turn
from benchmarks.profiling import profile
from benchmarks.program_cases import NEW_TOKENS, PROGRAMS, TOLERANCE
from benchmarks.programs_page import page, table
from benchmarks.speed import setting

GENERATIONS = 1000
log = logging.getLogger("torch2engine.benchmark")


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(call, seconds=0.7, most=9):
    """The median of as many calls as start within the time."""
    times = []
    while len(times) < most and sum(times) < seconds:
        start = now()
        call()
        times.append(now() - start)
    return 1000 * statistics.median(times)


def gpu_mebibytes():
    return torch.cuda.memory_allocated() / 2**20 if torch.cuda.is_available() else 0.0


def peak_mebibytes(call):
    if not torch.cuda.is_available():
        return 0.0
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() / 2**20


def free_mebibytes():
    """Of the whole GPU, so differences count only while no other process works."""
    return torch.cuda.mem_get_info()[0] / 2**20 if torch.cuda.is_available() else 0.0


def recorded(row, *parts):
    """Adds each part's figures to the row. One that fails leaves its traceback, and the others go on."""
    for part in parts:
        try:
            row.update(part())
        except Exception:
            row["failed"] = row.get("failed", "") + traceback.format_exc()
        log.info("So far: %s", row)
    return row


def on_engines(program, options):
    row = {}
    program.call()
    row["eager MiB"] = peak_mebibytes(program.call)
    engines = t2e.accelerate(program.model, program.run, cache=False, **program.options)
    row["accelerate s"] = engines.report.seconds
    log.info("%s", "\n".join(map(str, [engines.report, *(e for part in engines.report.parts for e in part.engines)])))
    start = now()
    program.call()
    row["first call s"] = now() - start
    for call in (program.call, program.first, program.short) * 3:
        call()
    log.info("Warm.")

    def speed():
        times = {"engines ms": milliseconds(program.call), "engines first ms": milliseconds(program.first, 0.2)}
        log.info("%s", engines.report)
        return {**times, "missed": engines.report.missed, "left": engines.report.left_in_torch}

    def memory():
        # TensorRT holds the weights and kernels itself. All else of an engine's comes from PyTorch's allocator.
        plans = sum(engine.stored_plan.size for engine in engines.engines) / 2**20
        return {"engines MiB": peak_mebibytes(program.call) + plans}

    def growth():
        before = gpu_mebibytes(), free_mebibytes()
        for _ in range(options.generations):
            program.short()
        grown = max(gpu_mebibytes() - before[0], before[1] - free_mebibytes())
        return {"generations": options.generations, "growth MiB": grown}

    def eager():
        twin = copy.deepcopy(program)  # A copy of a model has no engines.
        twin.short()
        times = {"eager ms": milliseconds(twin.call), "eager first ms": milliseconds(twin.first, 0.1)}
        return {**times, **twin.check(program.result())}

    def reload():
        with tempfile.TemporaryDirectory() as folder:
            engines.save(path := Path(folder, "program.t2e"), graph=not torch.cuda.is_available())
            engines.remove()
            start = now()
            t2e.load(path, model=program.model)
            program.short()
            return {"load s": now() - start}

    def profiled():
        log.info("%s", profile(program.profiled))
        return {}

    parts = [speed, memory, eager, profiled]
    parts += [growth, reload] if program.name == options.longer else []
    return lambda: recorded(row, *parts)


def compiled(program, options):
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The other jobs need the cores too.
    call, start = functools.partial(program.call, cache_implementation="static"), now()
    for _ in range(3):
        call()
    row = {"compile s": now() - start}
    return lambda: recorded(row, lambda: {"compiled ms": milliseconds(call, 1.2)})


def log_path(options, name, job):
    return Path(options.json).with_suffix(f".{name}.{job.__name__}.log")


def prepare(job, name, options):
    handler = logging.FileHandler(log_path(options, name, job), "w", "utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(threadName).9s %(message)s", "%M:%S"))
    logging.getLogger("torch2engine").addHandler(handler)
    logging.getLogger("torch2engine").setLevel(logging.INFO)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    try:
        program = PROGRAMS[name](name, options.tiny)
        log.info("The model is made.")
        return job(program, options)
    except Exception:
        log.exception("It failed.")
        raise


def measure(options):
    names = options.names or list(PROGRAMS)
    compared = [name for name in names if options.compile and PROGRAMS[name].is_compared_with_compiled]
    jobs = [(job, name) for name in names for job in (compiled, on_engines) if job is on_engines or name in compared]
    results = {name: {} for name in names}
    run = {"results": results, "new tokens": NEW_TOKENS, "jobs": len(jobs), "cores": os.cpu_count()}
    for (job, name), row in in_turn({each: (prepare, *each, options) for each in jobs}, options.limit):
        if failure := row.pop("failed", None):
            row[f"{job.__name__} failed"] = failure
        figures = (f"{key} {value:.4g}" for key, value in row.items() if isinstance(value, float))
        print(f"{name:18}{', '.join(figures)} {failure or ''}", flush=True)
        results[name].update(row)
        run["setting"] = run.get("setting") or (setting() if torch.cuda.is_available() else {})
        Path(options.json).write_text(json.dumps(run, indent=1), "utf-8")
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(PROGRAMS)}")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--longer", default="gpt2", help="the program that also repeats, and is saved and loaded")
    parser.add_argument("--generations", type=int, default=GENERATIONS, help="how often it repeats")
    parser.add_argument("--limit", type=int, default=900, help="seconds for the conversions")
    parser.add_argument("--json", default="programs.json", help="where to write the results")
    parser.add_argument("--from-json", help="earlier results to use instead of running")
    parser.add_argument("--page", help="where to write the Markdown page")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"unknown programs: {' '.join(unknown)}")
    if not (options.tiny or options.from_json or torch.cuda.is_available()):
        parser.error("this benchmark needs an NVIDIA GPU, or --tiny")
    run = json.loads(Path(options.from_json).read_bytes()) if options.from_json else measure(options)
    print(table(run["results"]))
    if options.page:
        Path(options.page).write_text(page(run), encoding="utf-8")
    rows = run["results"].values()
    return int(any("on_engines failed" in row or not row["error"] <= TOLERANCE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
