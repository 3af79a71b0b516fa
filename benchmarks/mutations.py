"""Plants faults in right graphs, and counts how many of them verification refuses.

    python -m benchmarks.mutations [MODEL ...] [--precisions float32 fp16] [--each N] [--seed N] [--verbose]

Each model is converted once for each precision. Every faulty graph is then verified on ONNX Runtime, so no GPU is used.
Only a graph that still runs on the example counts, as a fault that stops it is no test of a comparison.
A fault that passes is left out only if it changes no output beyond the tolerance, by a comparison of this file's own
on the samples and on other inputs. The exit status is 1 unless 99% of the others are refused.
"""

import argparse
import itertools
import sys
import warnings
import zlib
from collections import Counter
from dataclasses import dataclass

import numpy as np

import torch2engine as t2e
from benchmarks.faults import FAULTS, Planter
from tests.cases import architectures, small_models
from torch2engine._core.options import Options
from torch2engine._export.describe import described
from torch2engine._runtime.on_onnxruntime import OnnxRuntimeExecutor

CASES = {**architectures.CASES, **small_models.CASES}
MODELS = {
    "classifiers": ["control_convnet", "convnext_tiny", "timm_vit"],
    "text models": ["bert", "llama", "lstm_tagger"],
    "detectors": ["nms_boxes", "rtdetr", "fasterrcnn_mobilenet"],
    "voices": ["speecht5_hifigan", "istft_vocoder", "repeat_durations"],
}
PRECISIONS = {"float32": None, "fp16": "fp16"}
TARGET = 0.99
REFUSED, PASSED, HARMLESS = "refused", "PASSED", "harmless"


@dataclass(frozen=True)
class Result:
    model: str
    precision: str
    kind: str
    place: str
    outcome: str
    detail: str

    def __str__(self):
        return f"{self.outcome}: {self.model} in {self.precision}, {self.kind} at {self.place}. {self.detail[:200]}"


def other_inputs(calls, random):
    """The samples, and three variants of each: cut to sizes between theirs, with noise added and ids shuffled."""

    def varied(array, share, least):
        array = array[
            tuple(slice(low + round(share * (size - low))) for low, size in zip(least, array.shape, strict=True))
        ]
        if array.dtype.kind == "f":
            return (array + 0.3 * array.std() * random.standard_normal(array.shape)).astype(array.dtype)
        return random.permuted(array) if array.max() > 1 else array

    least = [np.min([array.shape for array in arrays], 0) for arrays in zip(*calls, strict=True)]
    variants = itertools.product(calls, (1, 0.7, 0.3))
    return [*calls, *([varied(a, share, low) for a, low in zip(call, least, strict=True)] for call, share in variants)]


def change(right, faulty, calls, tolerances):
    """How the faulty graph's outputs differ from the right one's, or None. It shares no code with verification."""
    for number, call in enumerate(calls, 1):
        try:
            expected = right(call)
        except t2e.InputError:
            continue
        try:
            actual = faulty(call)
        except t2e.InputError:
            return f"It does not run on input {number}."
        for index, (want, got, tolerance) in enumerate(zip(expected, actual, tolerances, strict=True)):
            where = f"Output {index} on input {number}"
            if want.shape != got.shape or (want.dtype.kind != "f" and not np.array_equal(want, got)):
                return f"{where} differs."
            usual = np.abs(want) < 1e30
            if not np.array_equal(want[~usual], got[~usual], equal_nan=True):
                return f"{where} differs in its infinities."
            want, error = want[usual].astype(float), got[usual].astype(float) - want[usual]
            if not np.linalg.norm(error) <= tolerance * np.linalg.norm(want):
                return f"{where} has a relative error of {np.linalg.norm(error) / np.linalg.norm(want):.2g}."
            if np.abs(error).max(initial=0) > 5 * tolerance * np.abs(want).max(initial=0):
                return f"{where} has an element that is off by {np.abs(error).max():.2g}."
    return None


def mutate(name, precision, each, seed=0):
    """Yields a result for up to `each` faults of every kind. Harmless ones come on top."""
    model, samples = CASES[name]()
    options = {"precision": PRECISIONS[precision], "backend": "onnxruntime"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fast = t2e.convert(model, samples=samples, fallback="error", cache=False, **options)
    graph = fast._program.parts[0].graph
    right = OnnxRuntimeExecutor(graph).run_arrays
    with described(model, None, samples, Options(backend="onnxruntime")) as source:
        verifier, calls = source.verifier, list(source.verifier.calls)
        tolerances = verifier.tolerances_for(graph, on_gpu=False)
        verifier.verify(right, graph, tolerances=tolerances)  # Refusing everything must not count as success.
        planter, others = Planter(graph, calls[0]), other_inputs(calls, np.random.default_rng(seed))

        def results(kind):
            random = np.random.default_rng([seed, zlib.crc32(f"{name} {precision} {kind}".encode())])
            for place, faulty in itertools.islice(planter.faulty_graphs(kind, random), 6 * each):
                run = OnnxRuntimeExecutor(faulty).run_arrays
                try:
                    run(calls[0])
                except t2e.Error:
                    continue
                try:
                    verifier.verify(run, faulty, tolerances=tolerances)
                except t2e.VerificationError as error:
                    yield Result(name, precision, kind, place, REFUSED, str(error))
                else:
                    found = change(right, run, others, tolerances)
                    yield Result(name, precision, kind, place, PASSED if found else HARMLESS, found or "")

        for kind in FAULTS:
            counted = 0
            for result in results(kind):
                yield result
                if (counted := counted + (result.outcome != HARMLESS)) == each:
                    break


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[name for names in MODELS.values() for name in names])
    parser.add_argument("--precisions", nargs="+", choices=list(PRECISIONS), default=list(PRECISIONS))
    parser.add_argument("--each", type=int, default=2, help="faults of each kind, for each model and precision")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="name every fault")
    arguments = parser.parse_args()
    results = []
    for name, precision in itertools.product(arguments.models, arguments.precisions):
        own = list(mutate(name, precision, arguments.each, arguments.seed))
        print(f"{name:24}{precision:9}{dict(Counter(result.outcome for result in own))}", flush=True)
        for result in own:
            if arguments.verbose or result.outcome == PASSED:
                print(f"    {result}", flush=True)
        results += own
    for kind in FAULTS:
        print(f"{kind:33}{dict(Counter(result.outcome for result in results if result.kind == kind))}")
    counts = Counter(result.outcome for result in results)
    total = counts[REFUSED] + counts[PASSED]
    print(f"{counts[REFUSED]} of {total} faults were refused. {counts[HARMLESS]} more changed no output.")
    return int(not total or counts[REFUSED] < TARGET * total)


if __name__ == "__main__":
    sys.exit(main())
