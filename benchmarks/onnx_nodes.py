"""Runs the node tests of the onnx package through `convert`, and compares with the results that they hold.

    python -m benchmarks.onnx_nodes [WORD ...] [--jobs N] [--stop-after SECONDS] [--json FILE] [--again wrong]

A test counts if ONNX Runtime passes it. It is right only if TensorRT built its engine, with its data inputs left as
inputs. Tests run in a seeded random order, so a run that is stopped early is a fair sample. Results are added to those
that FILE already has. The exit status is 1 if any result is wrong or anything crashes.
"""

import argparse
import random
import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

import torch2engine as t2e
from benchmarks import workers
from torch2engine._core.graph.analysis import SIZING_OPERANDS
from torch2engine._core.graph.graph import RANDOM_OPERATORS, all_nodes

LEFT_OUT = re.compile(r"_expanded|training")
TYPES = {"FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "BOOL", *(f"{u}INT{n}" for u in ("", "U") for n in (8, 16, 32, 64))}
# By operator, the inputs that real models hold as constants: sizes, axes, settings and weights.
CONSTANTS = {
    **{name: places for name, places in SIZING_OPERANDS.items() if name not in ("NonZero", "Unique", "Compress")},
    **dict.fromkeys(("Squeeze", "Unsqueeze", "CumSum", "CumProd", "Trilu"), (1,)),
    **dict.fromkeys(("Conv", "ConvTranspose", "QuantizeLinear", "DequantizeLinear", "Dropout", "DFT"), (1, 2)),
    **dict.fromkeys(("OneHot", "Col2Im", "InstanceNormalization", "GroupNormalization"), (1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3, 7)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"), range(1, 9)),
    **dict.fromkeys(("BatchNormalization", "Pad", "STFT"), range(1, 5)),
    "MelWeightMatrix": range(5),
    "NonMaxSuppression": (2, 3, 4),
}
OUTCOMES = ("right", "refused", "wrong", "crashed", "not counted")
BUDGET = 20
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}


def is_in_scope(name, model):
    kinds = [
        onnx.TensorProto.DataType.Name(v.type.tensor_type.elem_type) for v in (*model.graph.input, *model.graph.output)
    ]
    operators = {node.op_type for node in all_nodes(model.graph)}
    return set(kinds) <= TYPES and not (LEFT_OUT.search(name) or operators & RANDOM_OPERATORS)


def tests():
    """Each in scope, as its name, model, feeds and expected results."""
    for case in load_model_tests(kind="node"):
        if is_in_scope(case.name, case.model):
            inputs, outputs = (
                [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in side]
                for side in case.data_sets[0]
            )
            names = [value.name for value in case.model.graph.input]
            yield case.name, case.model, dict(zip(names, inputs, strict=True)), outputs


def with_constants(model, feeds):
    """The first input stays an input if no other would."""
    fixed = {
        name
        for node in model.graph.node
        for place, name in enumerate(node.input)
        if name in feeds and place in ((1,) if node.op_type.startswith("Reduce") else CONSTANTS.get(node.op_type, ()))
    }
    fixed -= set(list(feeds)[:1]) if fixed == set(feeds) else set()
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.initializer.extend(onnx.numpy_helper.from_array(feeds[name], name) for name in sorted(fixed))
    return copy, {name: array for name, array in feeds.items() if name not in fixed}


def agree(expected, actual):
    for want, got in zip(expected, map(np.asarray, actual), strict=True):
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return False
        if "float" not in want.dtype.name:
            if not np.array_equal(want, got):
                return False
            continue
        tolerance, finite = TOLERANCES.get(want.dtype.name, 1e-3), np.isfinite(want)
        want, got = want.astype(np.float64), got.astype(np.float64)
        is_near = np.linalg.norm(got[finite] - want[finite]) <= tolerance * np.linalg.norm(want[finite]) + 1e-7
        if not (is_near and np.array_equal(want[~finite], got[~finite], equal_nan=True)):
            return False
    return True


def passes_on_onnxruntime(model, feeds, expected):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return agree(expected, session.run(None, feeds))
    except Exception:
        return False


def outcome(model, feeds, expected):
    if not passes_on_onnxruntime(model, feeds, expected):
        return "not counted", ""
    model, feeds = with_constants(model, feeds)
    try:
        # The budget ends the search for the node at fault, which is the only node here.
        fast = t2e.convert(model, feeds, precision="fp32", cache=False, time_budget=BUDGET, progress=False)
        results = fast(**feeds)
        fast.synchronize()
    except t2e.Error as error:
        return "refused", " ".join(f"{type(error).__name__}: {error}".split())[:400]
    if not fast.engines:
        return "refused", "no engine was built"
    results = [x.cpu() if hasattr(x, "cpu") else x for x in (results if isinstance(results, tuple) else [results])]
    if agree(expected, results):
        return "right", ""
    return "wrong", " ".join(f"gives {results} for {expected}".split())[:1000]


def _prepare(arguments):
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    by_name = {name: test for name, *test in tests()}
    return sorted(by_name), lambda name: outcome(*by_name[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the tests with one of these in their names")
    parser.add_argument("--sample", type=int, help="run only so many")
    parser.add_argument("--seed", type=int, default=0, help="of the order")
    parser.add_argument("--again", nargs="+", choices=[*OUTCOMES, "missing"], help="only those with these outcomes")
    workers.add_arguments(parser)
    arguments = parser.parse_args()
    results = workers.kept_results(arguments)

    def choose(names):
        print(f"{len(names)} tests of onnx {onnx.__version__} are in scope.", flush=True)
        return [
            name
            for name in random.Random(arguments.seed).sample(names, len(names))
            if not arguments.words or any(word in name for word in arguments.words)
            if not arguments.again or results.get(name, ["missing"])[0] in arguments.again
        ][: arguments.sample]

    def record(name, result, crash):
        result = ("crashed", crash) if crash else result
        print(name, *result, flush=True)
        return result

    workers.run(_prepare, choose, record, results, arguments)
    counts = Counter(kind for kind, _ in results.values())
    print(f"{counts['right']} right of {counts.total() - counts['not counted']} that count: {dict(counts)}")
    return int(not counts or bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
