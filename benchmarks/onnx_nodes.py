"""Runs the node tests of the onnx package through `convert`, and compares with the results that they hold.

    python -m benchmarks.onnx_nodes [WORD ...] [--sample N] [--seed S] [--json FILE]

A test counts if ONNX Runtime passes it. It is right only if TensorRT built its engine, with its data inputs left as
inputs. The exit status is 1 if any result is wrong or anything crashes.
"""

import argparse
import json
import random
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests

import torch2engine as t2e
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
    try:
        return agree(expected, onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds))
    except Exception:
        return False


def outcome(model, feeds, expected):
    model, feeds = with_constants(model, feeds)
    try:
        # The budget ends the search for the node at fault, which is the only node here.
        fast = t2e.convert(model, feeds, precision="fp32", cache=False, time_budget=5, progress=False)
        results = fast(**feeds)
    except t2e.Error as error:
        return "refused", " ".join(str(error).split())[:300]
    except Exception as error:
        return "crashed", repr(error)[:300]
    if not fast.engines:
        return "refused", "no engine was built"
    results = [x.cpu() if hasattr(x, "cpu") else x for x in (results if isinstance(results, tuple) else [results])]
    return "right" if agree(expected, results) else "wrong", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the tests with one of these in their names")
    parser.add_argument("--sample", type=int, help="run only so many, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    named = [each for each in tests() if not arguments.words or any(word in each[0] for word in arguments.words)]
    counted = sorted((each for each in named if passes_on_onnxruntime(*each[1:])), key=lambda each: each[0])
    chosen = random.Random(arguments.seed).sample(counted, min(arguments.sample or len(counted), len(counted)))
    found = {}
    for name, *test in chosen:
        found[name] = outcome(*test)
        print(name, *found[name], flush=True)
    counts = Counter(kind for kind, _ in found.values())
    print(f"{len(named)} in scope, {len(counted)} pass on ONNX Runtime, {len(chosen)} run: {dict(counts)}")
    if arguments.json:
        arguments.json.write_text(json.dumps(found, indent=1))
    return int(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
