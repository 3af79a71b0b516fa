"""Converts every case in tests/cases, and checks each by a comparison of its own.

    python -m benchmarks.sweep [NAME ...] [--exporter dynamo] [--jobs N] [--json FILE] [--table docs/coverage.md]

Each case is converted twice: from both samples, and from the first alone with the axes and their ranges declared.
Both modules are then called with both samples. The exit status is 1 if any result is wrong or anything crashes.
"""

import argparse
import inspect
import json
import logging
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_iou

import torch2engine as t2e
from benchmarks.processes import PROCESSES
from tests.cases import architectures, onnx_graphs, small_models

FILES = {"architectures": architectures.CASES, "small_models": small_models.CASES, "onnx_graphs": onnx_graphs.CASES}
TOLERANCE = 5e-3
NMS_THRESHOLD = 0.5  # That of every detector among the cases.


def leaves(value, path="output"):
    """The arrays in a nested value, by path."""
    if isinstance(value, torch.Tensor):
        return {path: value.detach().cpu().numpy()}
    if isinstance(value, np.ndarray):
        return {path: value}
    if isinstance(value, (tuple, list)):
        items = enumerate(value)
    elif isinstance(value, Mapping):
        items = value.items()
    else:
        items = () if callable(value) else getattr(value, "__dict__", {}).items()
    return {name: array for key, item in items for name, array in leaves(item, f"{path}.{key}").items()}


def align_detections(expected, actual):
    """Pairs detections by position, as equal scores may come in either order.

    A box may be on one side alone only if it overlaps another by NMS's threshold to within 0.001, and may then push
    the last box off a full list.
    """
    for name in [name for name in expected if name.endswith(".boxes")]:
        group = name.removesuffix("boxes")
        if not len(expected[name]):
            raise ValueError("the original detects nothing, which would prove nothing")
        apart = np.abs(expected[name][:, None] - actual[name][None]).max(2)
        pairs = np.argwhere((apart < 1) & (expected[group + "labels"][:, None] == actual[group + "labels"][None]))
        alone, borderline = [], 0
        for side, paired in zip((expected, actual), pairs.T, strict=True):
            boxes = torch.from_numpy(side[name])
            close = ((box_iou(boxes, boxes) - NMS_THRESHOLD).abs() < 0.001).any(1)
            rows = [row for row in range(len(boxes)) if row not in paired]
            borderline += sum(bool(close[row]) for row in rows)
            alone += [row == len(boxes) - 1 for row in rows if not close[row]]
        if all(alone) and len(alone) <= borderline <= 1:
            for side, paired in zip((expected, actual), pairs.T, strict=True):
                side.update({key: array[paired] for key, array in side.items() if key.startswith(group)})


def difference(expected, actual):
    """What is wrong with a result, or None."""
    expected, actual = leaves(expected), leaves(actual)
    if list(expected) != list(actual):
        return f"outputs {list(actual)} instead of {list(expected)}"
    align_detections(expected, actual)
    for name, want in expected.items():
        got = actual[name]
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return f"{name} is {got.dtype}{got.shape} instead of {want.dtype}{want.shape}"
        if want.dtype.kind not in "fc":
            if not np.array_equal(want, got):
                return f"{name} differs"
            continue
        usual = np.abs(want) < 1e30
        if not np.allclose(want[~usual], got[~usual], equal_nan=True):
            return f"{name} differs in its infinities"
        error = np.linalg.norm(got[usual] - want[usual]) / max(np.linalg.norm(want[usual]), 1e-12)
        if not error <= TOLERANCE:
            return f"{name} has a relative error of {error:.2g}"
    return None


def declared_axes(model, samples):
    """dynamic_axes and profiles that cover both samples."""
    if isinstance(samples[0], Mapping):
        first, second = samples
        pairs = {name: (first[name].shape, second[name].shape) for name in first}
        return {
            "profiles": {
                name: (np.minimum(a, b).tolist(), a, np.maximum(a, b).tolist()) for name, (a, b) in pairs.items()
            }
        }
    names = list(inspect.signature(model.forward).parameters)
    first, second = (
        {k: v for name, arg in zip(names, s, strict=False) for k, v in leaves(arg, name).items()} for s in samples
    )
    axes, profile = {}, {}
    for name in first:
        for axis, (a, b) in enumerate(zip(first[name].shape, second[name].shape, strict=True)):
            if a != b:
                axes.setdefault(name, {})[axis] = f"n{a}_{b}"
                profile[f"n{a}_{b}"] = (min(a, b), a, max(a, b))
    return {"dynamic_axes": axes, "profiles": profile}


def convert_and_compare(model, samples, expected, may_refuse_second, /, **options):
    try:
        fast = t2e.convert(model, samples[0], cache=False, **options)
    except t2e.Error as error:
        return {"outcome": "refused", "detail": f"{type(error).__name__}: {error}"}
    report = fast.report
    result = {
        "outcome": "partial" if report.left_in_torch else "whole engine",
        "engine_share": report.engine_share,
        "exporter": report.exporter,
        "export_seconds": report.seconds.get("export"),
        "rewrites": sorted(report.rewrites),
        "verified_on": report.verified_on,
        "built_with": report.built_with,
        "detail": "; ".join([*(part["reason"] for part in report.left_in_torch), *report.notes]),
    }
    for number, (sample, want) in enumerate(zip(samples, expected, strict=True)):
        for _ in range(3):  # On a GPU, later calls replay a CUDA graph.
            try:
                got = fast(**sample) if isinstance(sample, Mapping) else fast(*sample)
            except t2e.InputError as error:
                outcome = "second call refused" if may_refuse_second and number else "wrong"
                return {**result, "outcome": outcome, "detail": str(error)}
            if problem := difference(want, got):
                return {**result, "outcome": "wrong", "detail": f"sample {number + 1}: {problem}"}
    return result


def run_case(file, name, modes, fallback, exporter):
    os.environ["TORCH2ENGINE_KEEP_SLOW_ENGINES"] = "1"  # It is the engine that must be right.
    warnings.simplefilter("ignore")
    model, samples = FILES[file][name]()
    if file == "onnx_graphs":
        import onnxruntime

        onnxruntime.set_default_logger_severity(4)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        expected = [outputs[0] if len(outputs := session.run(None, feed)) == 1 else outputs for feed in samples]
    else:
        with torch.no_grad():
            expected = [model(*sample) for sample in samples]
    options = {"fallback": fallback, **({} if file == "onnx_graphs" else {"exporter": exporter})}
    results = {}
    if "both" in modes:
        results["both"] = convert_and_compare(model, samples, expected, False, samples=samples[1:], **options)
    if "first" in modes:
        results["first"] = convert_and_compare(
            model, samples, expected, True, **options, **declared_axes(model, samples)
        )
    return results


def report_case(pipe, file, name, arguments):
    if arguments.verbose:
        logging.basicConfig(format=f"  [{name}] %(message)s", stream=sys.stdout)
        logging.getLogger("torch2engine").setLevel(logging.INFO)
    pipe.send(run_case(file, name, arguments.modes, arguments.fallback, arguments.exporter))


def in_a_process(file, name, arguments):
    """A crash in one case must not end the sweep."""
    start = time.perf_counter()
    ours, theirs = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=report_case, args=(theirs, file, name, arguments))
    process.start()
    theirs.close()
    try:
        results, detail = ours.poll(arguments.limit) and ours.recv(), f"no result within {arguments.limit} s"
    except EOFError:
        results, detail = None, "the process ended without a result"
    process.kill()
    results = results or {mode: {"outcome": "crash", "detail": detail} for mode in arguments.modes}
    first = results[arguments.modes[0]]
    outcomes = " / ".join(result["outcome"] for result in results.values())
    print(
        f"{name:26}{outcomes:36}{first.get('engine_share', 0):5.2f} "
        f"{first.get('exporter', ''):12}{time.perf_counter() - start:4.0f} s"
    )
    for detail in dict.fromkeys(
        r["detail"] for r in results.values() if r["outcome"] != "whole engine" or arguments.verbose
    ):
        print("    " + detail[: 3000 if arguments.verbose else 300].replace("\n", "\n    "))
    sys.stdout.flush()
    return {"file": file, "name": name, "exporter_option": arguments.exporter, **results}


def write_table(runs, path):
    """One column for each run. The exporter and the rewrites shown are from the last run that left the choice open."""
    places = [_heading(run) for run in runs]
    cases = [{(row["file"], row["name"]): row for row in run} for run in runs]
    lines = [
        "# Coverage",
        "",
        "`make sweep` converts each model in `tests/cases/` and compares the results with the original's: relative L2",
        f"error at most {TOLERANCE:g}, integers exact, detections paired by position. It does not rely on `verify`.",
        "The first outcome is from both samples. The second, where it differs, is from the first sample alone with its",
        "axes declared (`--modes both` leaves it out). A partial outcome gives its `engine_share`. A detection",
        "may be on one side alone only where NMS decided it within 0.001 of its threshold. All models are float32.",
        "",
        "`python -m benchmarks.sweep --from-json CPU.json GPU.json DYNAMO.json --table docs/coverage.md` writes this",
        "page. A column that names an exporter is from a run with `--exporter`.",
        "It keeps the last section, on [single operators](#single-operators).",
    ]
    for file in FILES:
        lines += [
            "",
            f"## {file}.py",
            "",
            f"| case | {' | '.join(places)} | exporter | rewrites |",
            "|---" * (len(runs) + 3) + "|",
        ]
        for name in FILES[file]:
            rows = [each.get((file, name), {}) for each in cases]
            if not (present := [row for row in rows if row]):
                continue
            cells = [
                " / ".join(dict.fromkeys(_cell(row[mode]) for mode in ("both", "first") if mode in row)) for row in rows
            ]
            last = ([row for row in present if _exporter_option(row) == "auto"] or present)[-1]["both"]
            lines.append(
                f"| {name} | {' | '.join(cells)} | {last.get('exporter', '')} | {', '.join(last.get('rewrites', ()))} |"
            )
        counts = [Counter(row["both"]["outcome"] for row in run if row["file"] == file) for run in runs]
        lines.append(
            f"| **total** | {' | '.join(', '.join(f'{n} {o}' for o, n in c.most_common()) for c in counts)} | | |"
        )
    before = Path(path).read_text(encoding="utf-8") if Path(path).exists() else ""
    kept = before.partition("\n## Single operators")[1:]
    Path(path).write_text("\n".join(lines) + "\n" + "".join(kept), encoding="utf-8")


def _exporter_option(row):
    return row.get("exporter_option", "auto")


def _heading(run):
    row = next(row for row in run if "built_with" in row["both"])
    place = f"{row['both']['built_with']}, run on {row['both']['verified_on']}"
    return place if _exporter_option(row) == "auto" else f'`exporter="{_exporter_option(row)}"`: {place}'


def _cell(result):
    return result["outcome"] + (f" ({result['engine_share']:.2f})" if result["outcome"] == "partial" else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="cases or files; default: all")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--modes", nargs="+", choices=["both", "first"], default=["both", "first"])
    parser.add_argument("--fallback", choices=["torch", "error"], default="torch")
    parser.add_argument("--exporter", choices=["auto", "torchscript", "dynamo"], default="auto")
    parser.add_argument("--limit", type=int, default=1200, help="seconds for one case")
    parser.add_argument("--verbose", action="store_true")
    parser.add_argument("--json", help="where to write the results")
    parser.add_argument("--from-json", nargs="+", help="earlier results to use instead of running")
    parser.add_argument("--table", help="where to write the Markdown page")
    arguments = parser.parse_args()
    if arguments.from_json:
        runs = [json.loads(Path(path).read_text(encoding="utf-8")) for path in arguments.from_json]
    else:
        chosen = [(f, n) for f in FILES for n in FILES[f] if not arguments.names or {f, n} & set(arguments.names)]
        with ThreadPoolExecutor(arguments.jobs) as pool:
            runs = [[]]
            for finished in as_completed(pool.submit(in_a_process, *case, arguments) for case in chosen):
                runs[0] = sorted(
                    [*runs[0], finished.result()], key=lambda row: chosen.index((row["file"], row["name"]))
                )
                if arguments.json:  # After each case, so that a sweep that is stopped loses nothing.
                    Path(arguments.json).write_text(json.dumps(runs[0], indent=1), encoding="utf-8")
    if arguments.table:
        write_table(runs, arguments.table)
    outcomes = Counter(row[mode]["outcome"] for run in runs for row in run for mode in ("both", "first") if mode in row)
    print(dict(outcomes))
    return int(not outcomes or bool(outcomes["wrong"] or outcomes["crash"]))


if __name__ == "__main__":
    sys.exit(main())
