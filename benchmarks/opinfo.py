"""Converts each operator in PyTorch's OpInfo database on one input, and compares it with PyTorch on others.

    python -m benchmarks.opinfo [NAME ...] [--jobs N] [--json FILE] [--again wrong] [--table docs/operator-sweep.md]

A NAME may have wildcards. Results are added to those that FILE already has, so a part can be run again.
The exit status is 1 if any result is wrong or anything crashes.
"""

import argparse
import fnmatch
import sys
from collections import Counter
from pathlib import Path

from benchmarks import workers

OUTCOMES = ("crash", "wrong", "refused", "right")  # An operator has the first that any of its samples has.
HARMS = ("as a finite number", "as NaN or infinity in place of a number", "only in which of NaN, inf and -inf it gives")


def _prepare(arguments):
    from benchmarks import opinfo_cases

    options = {"backend": arguments.backend, "exporter": arguments.exporter, "simplify": arguments.simplify}
    names = list(opinfo_cases.operators())
    return names, lambda name: opinfo_cases.sweep(name, arguments.samples, options, arguments.tolerance)


def outcome_of(rows):
    found = {row["outcome"] for row in rows}
    return next((outcome for outcome in OUTCOMES if outcome in found), "random" if found else "left out")


def run(arguments, results):
    """Adds to `results`, and gives the names that it ran."""

    def choose(names):
        return [
            name
            for name in names
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in arguments.names or ["*"])
            if not arguments.again or (outcome_of(results[name]) if name in results else "missing") in arguments.again
        ]

    def record(name, rows, crash):
        rows = [{"outcome": "crash", "error": crash}] if crash else rows
        print(name, outcome_of(rows), ", ".join(_wrong_inputs(rows)), flush=True)
        return rows

    return workers.run(_prepare, choose, record, results, arguments)


def _wrong_inputs(rows):
    return list(dict.fromkeys(kind for row in rows for kind in row.get("wrong", ())))


def write_table(results, path):
    """Replaces the page's last section, and keeps the method above it."""
    heading = "## Results"
    method = Path(path).read_text(encoding="utf-8").partition(heading)[0]
    places = sorted({row["on"] for rows in results.values() for row in rows if "on" in row})
    lines = [heading, "", f"Run on {' and '.join(places)}. [Coverage](coverage.md#single-operators) has the counts."]
    groups = {}
    for name, rows in sorted(results.items()):
        outcome = outcome_of(rows)
        if outcome == "wrong":
            outcome = f"wrong, {HARMS[min(row['harm'] for row in rows if 'harm' in row)]}"
        elif outcome == "refused" and any("exporter" in row for row in rows):
            outcome = "refused for some samples or inputs"
        groups.setdefault(outcome, []).append(f"`{name.removeprefix('nn.functional.')}`")
    lines += ["", "| outcome | operators |", "|---|---|"]
    order = sorted(
        groups.keys() - {"right"}, key=lambda key: (key.startswith("left"), not key.startswith("wrong"), key)
    )
    lines += [f"| {key} | {', '.join(groups[key])} |" for key in order]
    Path(path).write_text(method + "\n".join(lines) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators; default: all")
    workers.add_arguments(parser)
    parser.add_argument("--samples", type=int, default=8, help="float32 samples for each operator")
    parser.add_argument("--backend", choices=["onnxruntime", "auto"], default="onnxruntime", help="auto builds engines")
    parser.add_argument("--exporter", choices=["auto", "torchscript", "dynamo"], default="auto")
    parser.add_argument("--simplify", action="store_true", help="run onnxsim, which starts a process for each sample")
    parser.add_argument("--tolerance", type=float, default=1e-3)
    parser.add_argument("--again", nargs="+", choices=[*OUTCOMES, "missing"], help="only those with these outcomes")
    parser.add_argument("--no-run", action="store_true", help="use the results in --json as they are")
    parser.add_argument("--table", help="the Markdown page whose results to replace")
    arguments = parser.parse_args()
    results = workers.kept_results(arguments)
    names = list(results) if arguments.no_run else run(arguments, results)
    if arguments.table:
        write_table(results, arguments.table)
    outcomes = Counter(outcome_of(results[name]) for name in names)
    print(dict(outcomes))
    return int(not outcomes or bool(outcomes["wrong"] or outcomes["crash"]))


if __name__ == "__main__":
    sys.exit(main())
