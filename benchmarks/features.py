"""Times what has no peer: dynamic engines, quantization, the host's cost, refits, the decorator and caches.

    python -m benchmarks.features [NAME ...] [--json FILE] [--page FILE]

A NAME may be the first words of several, such as "matmuls".
As in benchmarks.speed, all are prepared at once, and then timed one at a time.
"""

import argparse
import copy
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

import torch2engine as t2e
from benchmarks import models, tables
from benchmarks.processes import in_turn
from benchmarks.speed import error_of, milliseconds, setting

os.environ["TORCH2ENGINE_KEEP_SLOW_ENGINES"] = "1"  # It is the engine that is timed.
BATCHES = (1, 8, 32)
REST = {"resnet50": (), "bert": (128,)}
SECOND_LOAD = """
import sys, time, torch, torch2engine as t2e
from torch2engine._build.builder.choice import choose_variant
load, _ = t2e.load, choose_variant(0).load()
x = torch.ones(1, 3, 224, 224)
start = time.perf_counter()
torch.zeros(1, device="cuda")
cuda = time.perf_counter()
load(sys.argv[1])(x).cpu()
print(cuda - start, time.perf_counter() - cuda)
"""


def batches(name, sizes, asked):
    """An engine for the batch `sizes`, the first being the example's, timed at those that are `asked`."""
    model, draw = models.make(name, torch.float32)
    fast = t2e.convert(model, samples=[draw(size, *REST[name]) for size in sizes], precision="fp16", cache=False)
    inputs = {size: [draw(size, *REST[name]) for _ in range(4)] for size in asked}
    results = {size: [error_of(model(*call), fast(*call)) for call in calls][-1] for size, calls in inputs.items()}
    return lambda: {size: {"ms": milliseconds(fast, inputs[size]), **results[size]} for size in asked}


def matmuls(precision):
    layers = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(2))).cuda()
    inputs = [(torch.randn(2048, 4096, device="cuda"),) for _ in range(4)]
    fast = t2e.convert(layers, inputs[0], precision=precision, cache=False)
    return lambda: {"ms": milliseconds(fast, inputs), "share": fast.report.reduced_share}


def quantized_bert(precision):
    model, draw = models.make("bert", torch.float32)
    inputs = [draw(8, 128) for _ in range(4)]
    fast = t2e.convert(model, samples=inputs[:2], precision=precision, cache=False)
    error = error_of(model(*inputs[3]), fast(*inputs[3]))["error"]
    return lambda: {"ms": milliseconds(fast, inputs), "share": fast.report.reduced_share, "error": error}


def host_cost():
    x = torch.randn(8, 64, device="cuda")
    fast = t2e.convert(torch.nn.Linear(64, 64).cuda(), x, cache=False)

    def microseconds(call):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call(x)
        return (time.perf_counter() - start) * 1e6 / 200

    def measure():
        rounds = [(microseconds(fast), microseconds(torch.relu)) for _ in range(31)]
        return dict(zip(("engine_us", "relu_us"), map(statistics.median, zip(*rounds, strict=True)), strict=True))

    return measure


def refit(batch):
    model, draw = models.make("resnet50", torch.float32)
    (x,) = draw(batch)
    fast = t2e.convert(model, x, precision="fp16", refittable=True, cache=False)

    def measure():
        times = []
        for _ in range(5):
            for weight in model.parameters():
                weight.mul_(1 + 0.02 * torch.randn_like(weight))
            torch.cuda.synchronize()
            start = time.perf_counter()
            fast.refit(model)
            times.append(time.perf_counter() - start)
        return {"first_s": times[0], "median_s": statistics.median(times), **error_of(model(x), fast(x))}

    return measure


def decorated():
    torch.set_grad_enabled(False)
    model, draw = models.make("resnet50", torch.float32)
    inputs, twin = [draw(32) for _ in range(4)], t2e.convert(copy.deepcopy(model), precision="fp16", cache=False)
    result = [error_of(model(*call), twin(*call)) for call in inputs][-1]
    fast = t2e.engine_of(twin)
    return lambda: {"decorated_ms": milliseconds(twin, inputs), "module_ms": milliseconds(fast, inputs), **result}


def cached():
    model, draw = models.make("resnet50", torch.float32)

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            reports = [t2e.convert(model, x, precision="fp16", cache=folder).report for x in [draw(1)] * 2]
        cold, warm = (sum(report.seconds.values()) - report.seconds["export"] for report in reports)
        return {"cold_s": cold, "cached_s": warm, "from_cache": reports[1].from_cache}

    return measure


def second_load():
    """The file has no plan, so that its first load must rebuild it."""
    folder = tempfile.TemporaryDirectory()
    path, os.environ["TORCH2ENGINE_CACHE"] = Path(folder.name, "resnet50.t2e"), folder.name
    model, draw = models.make("resnet50", torch.float32, "cpu")
    t2e.convert(model, draw(1), precision="fp16", backend="onnxruntime", cache=False).save(path)
    t2e.load(path)

    def measure():
        with folder:
            done = subprocess.run([sys.executable, "-c", SECOND_LOAD, path], capture_output=True, check=True)
        return dict(zip(("cuda_start_s", "first_result_s"), map(float, done.stdout.split()), strict=True))

    return measure


JOBS = {
    **{f"{name}-dynamic": (batches, name, (8, 1, 32), (*BATCHES, 12)) for name in REST},
    **{f"{name}-static-{size}": (batches, name, (size,), (size,)) for name in REST for size in (*BATCHES, 12)},
    **{f"matmuls-{precision}": (matmuls, precision) for precision in ("fp16", "int8", "fp8")},
    **{f"precision-{precision}": (quantized_bert, precision) for precision in ("fp16", "int8+fp16", "fp8+fp16")},
    "host-cost": (host_cost,),
    "refit-1": (refit, 1),
    "refit-32": (refit, 32),
    "decorated": (decorated,),
    "cached": (cached,),
    "second-load": (second_load,),
}


def measure(names, arguments):
    run = {**setting(), "results": {}}
    for name, result in in_turn({name: JOBS[name] for name in names}, arguments.limit):
        run["results"][name] = result
        print(f"{name:20}{result}", flush=True)
        tables.save(arguments.json, run)
    return run


def figures(result):
    """Each number under its name, which ends in its unit."""
    if "failed" in result:
        return "failed"
    return ", ".join(
        f"batch {name}: {value['ms']:.3f} ms" if isinstance(value, dict) else f"`{name}` {value:.3g}"
        for name, value in result.items()
        if isinstance(value, (dict, float))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(JOBS)}")
    parser.add_argument("--limit", type=int, default=1800, help="seconds for preparing")
    tables.add_options(parser, "features.json")
    arguments = parser.parse_args()
    groups = {w: [w] if w in JOBS else [name for name in JOBS if name.startswith(f"{w}-")] for w in arguments.names}
    if unknown := [word for word, names in groups.items() if not names]:
        parser.error(f"unknown names: {' '.join(unknown)}")
    chosen = list(itertools.chain(*groups.values())) or list(JOBS)
    run = tables.load(arguments.from_json) if arguments.from_json else measure(chosen, arguments)
    shown = defaultdict(list)
    for name, result in run["results"].items():
        shown["precision" if name.startswith("precision") else "features"].append([name, figures(result)])
    for table, rows in shown.items():
        tables.show(table, tables.markdown(["name", "result"], rows), run, arguments.page)
    return int(any("failed" in result for result in run["results"].values()))


if __name__ == "__main__":
    sys.exit(main())
