"""Types and forms of standard ONNX operators that TensorRT lacks."""

import numpy as np
import onnxruntime
import pytest

import torch2engine as t2e
from tests.helpers import QUICK, assert_same

from .test_other_tools import BUILDS, Input, f, single


def edges(dtype):
    """A column and a row, which together give every pair of the numbers at which arithmetic changes."""
    limits = np.iinfo(dtype)
    numbers = {limits.min, limits.min + 1, 1, 2, 3, 7, limits.bits - 1, limits.bits, limits.max - 1, limits.max}
    numbers |= {limits.max // 2 + step for step in range(-1, 3)} | {limits.max // 3} | ({-1, -7} if limits.min else {0})
    column = np.array(sorted(numbers), dtype)[:, None]
    return column, column[column != 0]


def shifted(direction):
    def shift(number, places, bits):
        places = places if 0 <= places < bits else bits
        return number << places if direction == "LEFT" else number >> places

    return "BitShift", {"direction": direction}, shift


INTEGER_OPERATORS = {
    "left": shifted("LEFT"),
    "right": shifted("RIGHT"),
    "sub": ("Sub", {}, lambda a, b, _: a - b),
    "mul": ("Mul", {}, lambda a, b, _: a * b),
    "div": ("Div", {}, lambda a, b, _: a // b),
    "mod": ("Mod", {}, lambda a, b, _: a % b),
    "max": ("Max", {}, lambda a, b, _: max(a, b)),
    "xor": ("BitwiseXor", {}, lambda a, b, _: a ^ b),
}


@BUILDS
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in INTEGER_OPERATORS for dtype in ("uint16", "uint32", "uint64")]
    + [(name, dtype) for name in ("left", "right") for dtype in ("int8", "int32", "int64")],
)
def test_integers_agree_with_python(name, dtype, options):
    (operator, attributes, function), (column, row) = INTEGER_OPERATORS[name], edges(dtype)
    model, feeds = single(operator, [Input(column), Input(row)], dtype, opset=28, **attributes)
    bits = np.iinfo(dtype).bits
    exact = [[function(a, b, bits) % 2**bits for b in row.tolist()] for a in column.ravel().tolist()]
    actual = t2e.convert(model, feeds, verify=False, **options)(**feeds).cpu().numpy()
    assert actual.dtype == dtype
    assert actual.tolist() == np.array(exact, np.uint64).astype(dtype).tolist()


def resize(roi=None, scales=None, sizes=None, **attributes):
    given = [None if each is None else np.array(each, kind) for each, kind in ((roi, "f"), (scales, "f"), (sizes, "q"))]
    return single("Resize", [IMAGE, *given], opset=19, **attributes)


IMAGE, LARGE = Input(f(2, 3, 7, 9)), Input(edges("uint64")[0])
GAPS = {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 1, 0, 2], "opset": 19}
CASES = {
    "uint64 to float": single("Cast", [LARGE], to=1),
    "float to uint64": single("Cast", [Input(np.array([0, 3.7, 2.0**63, 1.5e19], np.float32))], "uint64", to=13),
    "uint64 to uint32": single("Cast", [LARGE], "uint32", to=12),
    "order of uint64": single("Less", [LARGE, edges("uint64")[1]], "bool"),
    "dilated mean": single("AveragePool", [IMAGE], strides=[2, 1], **GAPS),
    "dilated mean with padding": single("AveragePool", [IMAGE], count_include_pad=1, **GAPS),
    "cubes": single("LpPool", [IMAGE], p=3, **GAPS),
    "crop": resize(
        [-0.2, 0.1, 1, 1.3],
        sizes=[5, 6],
        axes=[3, 2],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
    ),
    "symmetric": resize(scales=[1, 1, 0.6, 1.7], mode="linear", coordinate_transformation_mode="half_pixel_symmetric"),
    "aspect ratio": resize(sizes=[12, 12], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
    "vector by matrices": single("MatMul", [Input(f(4)), Input(f(2, 4, 3))]),
    "upper triangle of integers": single("Trilu", [Input(np.arange(20).reshape(4, 5)), np.array(-1)], "int64"),
    "lower triangle of floats": single("Trilu", [Input(f(2, 4, 3)), np.array(-1)], upper=0),
    "products": single("CumProd", [IMAGE, np.array(-1)], opset=26),
    "later products": single("CumProd", [IMAGE, np.array(2)], opset=26, reverse=1, exclusive=1),
    "attention in float32": single("Attention", [Input(f(1, 2, 3, 16)) for _ in range(3)], opset=23, is_causal=1),
    "masked attention in float32": single(
        "Attention",
        [Input(f(1, 3, 64)), Input(f(1, 5, 32)), Input(f(1, 5, 32)), Input(np.tri(3, 5, dtype=bool))],
        opset=23,
        q_num_heads=4,
        kv_num_heads=2,
    ),
}


@BUILDS
@pytest.mark.parametrize("case", CASES)
def test_same_as_onnx_runtime(case, options):
    model, feeds = CASES[case]
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    fast = t2e.convert(model, feeds, verify=False, precision="fp32", **options)
    assert fast.report.rewrites
    assert_same([each.astype(each.dtype.name) for each in expected], fast(**feeds))  # torch takes no ulonglong.


def test_a_power_of_uint64_is_refused():
    model, feeds = single("Pow", [Input(f(3)), Input(np.ones(3, np.uint64))])
    with pytest.raises(t2e.BuildError, match="computes in uint64"):
        t2e.convert(model, feeds, verify=False, **QUICK)


def test_unsigned_types_survive_a_file(tmp_path):
    column, row = edges("uint64")
    model, feeds = single("Add", [Input(column), row], "uint64")
    t2e.convert(model, feeds, **QUICK).save(tmp_path / "sum.t2e")
    assert t2e.load_numpy(tmp_path / "sum.t2e", backend="onnxruntime")(column).tolist() == (column + row).tolist()
