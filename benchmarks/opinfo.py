"""Converts each operator in PyTorch's OpInfo database on one input, and compares it with PyTorch on others.

    python -m benchmarks.opinfo [NAME ...] [--jobs N] [--json FILE] [--again wrong] [--table docs/operator-sweep.md]

A NAME may have wildcards. Results are added to those that FILE already has, so a part can be run again.
The exit status is 1 if any result is wrong or anything crashes.
"""

import argparse
import fnmatch
import gc
import json
import multiprocessing
import os
import queue
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OUTCOMES = ("crash", "wrong", "refused", "right")  # An operator has the first that any of its samples has.
START_SECONDS = 600


def _serve(pipe, arguments):
    """Sends the operators' names, and then the results for each name that it gets."""
    from benchmarks import opinfo_cases

    if not arguments.verbose:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    options = {"backend": arguments.backend, "exporter": arguments.exporter, "simplify": arguments.simplify}
    pipe.send(list(opinfo_cases.operators()))
    while name := pipe.recv():
        gc.freeze()  # Otherwise each collection goes through the whole database.
        try:
            pipe.send(opinfo_cases.sweep(name, arguments.samples, options, arguments.tolerance))
        except Exception:
            pipe.send([{"outcome": "crash", "error": traceback.format_exc()[-1500:]}])


class Worker:
    """A process that takes one operator after another, and is replaced if it dies or hangs.

    It is not forked, because importing the database starts CUDA.
    """

    def __init__(self, arguments):
        self.arguments = arguments
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.arguments), daemon=True)
        self.process.start()
        theirs.close()
        self.names = self._receive(START_SECONDS)

    def _receive(self, seconds):
        if not self.pipe.poll(seconds):
            raise TimeoutError
        return self.pipe.recv()

    def run(self, name):
        self.pipe.send(name)
        try:
            return self._receive(self.arguments.limit)
        except (EOFError, TimeoutError) as error:
            self.process.kill()
            self._start()
            return [{"outcome": "crash", "error": type(error).__name__}]


def outcome_of(rows):
    found = {row["outcome"] for row in rows}
    return next((outcome for outcome in OUTCOMES if outcome in found), "random" if found else "left out")


def run(arguments, results):
    """Adds to `results`, and gives the names that it ran."""
    first, pending, lock = Worker(arguments), queue.SimpleQueue(), threading.Lock()
    chosen = [
        name
        for name in first.names
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in arguments.names or ["*"])
        if not arguments.again or (outcome_of(results[name]) if name in results else "missing") in arguments.again
    ]
    for name in (*chosen, *[None] * arguments.jobs):
        pending.put(name)

    def work(worker):
        worker = worker or Worker(arguments)
        while name := pending.get():
            rows = worker.run(name)
            with lock:
                results[name] = rows
                print(name, outcome_of(rows), ", ".join(_wrong_inputs(rows)), flush=True)
                if arguments.json:  # After each operator, so that a sweep that is stopped loses nothing.
                    Path(arguments.json).write_text(json.dumps(results), encoding="utf-8")

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(work, [first, *[None] * (arguments.jobs - 1)]))
    return chosen


def _wrong_inputs(rows):
    return list(dict.fromkeys(kind for row in rows for kind in row.get("wrong", ())))


def write_table(results, path):
    """Replaces the page's last section, and keeps the method above it."""
    heading = "## Results"
    method = Path(path).read_text(encoding="utf-8").partition(heading)[0]
    operators = Counter(map(outcome_of, results.values()))
    samples = Counter(row["outcome"] for rows in results.values() for row in rows)
    columns = [each for each in (*OUTCOMES[::-1], "random", "left out") if operators[each] or each == "wrong"]
    places = sorted({row["on"] for rows in results.values() for row in rows if "on" in row})
    lines = [heading, "", f"Run on {' and '.join(places)}.", "", f"| | {' | '.join(columns)} |"]
    lines.append("|---" * (len(columns) + 1) + "|")
    for title, counts in (("operators", operators), ("samples", samples)):
        lines.append(f"| {title} | {' | '.join(str(counts[each]) for each in columns)} |")
    groups = {}
    for name, rows in sorted(results.items()):
        outcome = outcome_of(rows)
        if outcome == "wrong":
            result = "a finite number" if any(row.get("finite") for row in rows) else "NaN or infinity"
            outcome = f"wrong, as {result}, for: {', '.join(sorted(_wrong_inputs(rows)))}"
        elif outcome == "refused" and any("exporter" in row for row in rows):
            outcome = "refused for some samples or inputs"
        groups.setdefault(outcome, []).append(f"`{name.removeprefix('nn.functional.')}`")
    lines += ["", "| outcome | operators |", "|---|---|"]
    lines += [f"| {key} | {', '.join(names)} |" for key, names in sorted(groups.items())[::-1] if key != "right"]
    Path(path).write_text(method + "\n".join(lines) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators; default: all")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--samples", type=int, default=8, help="float32 samples for each operator")
    parser.add_argument("--backend", choices=["onnxruntime", "auto"], default="onnxruntime", help="auto builds engines")
    parser.add_argument("--exporter", choices=["auto", "torchscript", "dynamo"], default="auto")
    parser.add_argument("--simplify", action="store_true", help="run onnxsim, which starts a process for each sample")
    parser.add_argument("--tolerance", type=float, default=1e-3)
    parser.add_argument("--limit", type=int, default=300, help="seconds for one operator")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--json", help="where the results are kept")
    parser.add_argument("--again", nargs="+", choices=[*OUTCOMES, "missing"], help="only those with these outcomes")
    parser.add_argument("--no-run", action="store_true", help="use the results in --json as they are")
    parser.add_argument("--table", help="the Markdown page whose results to replace")
    arguments = parser.parse_args()
    is_kept = arguments.json and Path(arguments.json).exists()
    results = json.loads(Path(arguments.json).read_text(encoding="utf-8")) if is_kept else {}
    names = list(results) if arguments.no_run else run(arguments, results)
    if arguments.table:
        write_table(results, arguments.table)
    outcomes = Counter(outcome_of(results[name]) for name in names)
    print(dict(outcomes))
    return int(not outcomes or bool(outcomes["wrong"] or outcomes["crash"]))


if __name__ == "__main__":
    sys.exit(main())
