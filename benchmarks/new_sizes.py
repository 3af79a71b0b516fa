"""Times calls at lengths that an engine has never seen, straight after conversion, and follows the host's memory.

    python -m benchmarks.new_sizes [MODEL ...] [--requests N] [--sizes N] [--json FILE] [--page FILE]

Each model is converted in fp16 from its smallest and its largest call. It then answers requests of distinct random
lengths, one at a time, and so does eager PyTorch in float16. Each request is timed until the GPU has finished it, and
the two results are compared. Then the engine alone takes more sizes, all different, while the process's memory is read.
"""

import argparse
import itertools
import random
import statistics
import sys
import time

import psutil
import torch

import torch2engine as t2e
from benchmarks import models, tables
from benchmarks.processes import in_turn
from benchmarks.speed import error_of, setting

BATCHES = range(1, 5)
LENGTHS = {"bert": range(8, 513), "wavlm": range(16_000, 160_001)}
MARKS = 4


def timed(function, args):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function(*args)
    torch.cuda.synchronize()
    return result, 1000 * (time.perf_counter() - start)


def host_mib():
    return round(psutil.Process().memory_info().rss / 2**20)


def until(seconds, items):
    """An engine that compiles at each size would take hours."""
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, items)


def prepare(name, arguments):
    torch.set_grad_enabled(False)
    (model, draw), (half, draw_half) = (models.make(name, dtype) for dtype in (torch.float32, torch.half))
    first, *between, last = LENGTHS[name]
    samples = [draw(BATCHES[0], first), draw(BATCHES[-1], last)]
    half(*draw_half(1, first))
    start = time.perf_counter()
    fast = t2e.convert(model, samples=samples, precision="fp16", fallback="error", cache=False)
    converted_s, chance = time.perf_counter() - start, random.Random(0)
    lengths = chance.sample(between, arguments.requests)
    sizes = chance.sample(list(itertools.product(BATCHES, between)), arguments.sizes)

    def measure():
        times, errors = {"eager": [], "torch2engine": []}, []
        for length in until(arguments.seconds, lengths):
            args = draw(1, length)
            actual, mine = timed(fast, args)
            expected, theirs = timed(half, [each.half() if each.is_floating_point() else each for each in args])
            times["torch2engine"].append(mine)
            times["eager"].append(theirs)
            errors.append(error_of(expected, actual))
        memory = [host_mib()]
        for size in until(arguments.seconds, sizes):
            timed(fast, draw(*size))
            memory.append(host_mib())
        return {
            "ms": times,
            "host_mib": memory,
            "wrong": [length for length, each in zip(lengths, errors, strict=False) if not each.get("right")],
            "largest_error": max(each.get("error", 0) for each in errors),
            "converted_s": converted_s,
            "report": fast.report.to_dict(),
        }

    return measure


def row(name, result):
    if "failed" in result:
        return [name, "failed", *[""] * 5]
    times, memory = result["ms"], result["host_mib"]
    cells = [f"{sum(each):.0f}, {statistics.median(each):.1f}, {max(each):.1f}" for each in times.values()]
    marks = [round(part * (len(memory) - 1) / MARKS) for part in range(MARKS + 1)]
    peaks = ", ".join(f"{max(memory[start : end + 1])} to {end}" for start, end in itertools.pairwise(marks))
    speed_up = sum(times["eager"]) / sum(times["torch2engine"])
    return [name, str(len(times["eager"])), str(len(result["wrong"])), *cells, f"{speed_up:.2f}", peaks]


def measure(arguments):
    run = {**setting(), "results": {}}
    jobs = {name: (prepare, name, arguments) for name in arguments.names or LENGTHS}
    for name, result in in_turn(jobs, arguments.limit):
        run["results"][name] = result
        tables.save(arguments.json, run)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(LENGTHS)}")
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--sizes", type=int, default=2000)
    parser.add_argument("--seconds", type=int, default=50, help="the most that the requests take, and the sizes")
    parser.add_argument("--limit", type=int, default=1800, help="seconds for converting")
    tables.add_options(parser, "new-sizes.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(LENGTHS):
        parser.error(f"unknown models: {' '.join(unknown)}")
    run = tables.load(arguments.from_json) if arguments.from_json else measure(arguments)
    head = ["model", "requests", "wrong", "eager", "torch2engine", "speed-up", "peak host MiB, up to so many sizes"]
    rows = [row(name, result) for name, result in run["results"].items()]
    tables.show("new-sizes", tables.markdown(head, rows), run, arguments.page)
    return int(any("failed" in result or result["wrong"] for result in run["results"].values()))


if __name__ == "__main__":
    sys.exit(main())
