"""The samples of PyTorch's OpInfo database as models, the inputs that each is called with, and the comparison."""

import functools
import itertools
import math
import warnings
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch2engine as t2e

MOST_SAMPLES_SEEN = 400
SLOW_SAMPLE = 4  # A sample that is refused, or that needs torch.export, uses up this many of an operator's samples.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNINITIALISED |= {"resize_", "resize_as_"}
ANY_INDEX_OF_A_TIE = {"argsort", "kthvalue", "median", "mode", "nanmedian", "sort", "topk"}
CASTS_TO_INTEGERS = {"byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32}
CASTS_TO_INTEGERS |= {"long": torch.int64}
SORTED_OPERANDS = {"bucketize": 1, "searchsorted": 0}
SIZED_BY_VALUES = {"bincount", "nn.functional.one_hot"}


def _among(like, *values):
    return torch.tensor(values, dtype=like.dtype)[torch.randint(len(values), like.shape)]


def _signed(like, magnitudes):
    return magnitudes * _among(like, -1, 1)


def _decades(low, high):
    return lambda x: _signed(x, 10 ** torch.empty(x.shape).uniform_(low, high))


def _sprinkled(*values):
    return lambda x: torch.where(torch.rand(x.shape) < 0.3, _among(x, *values), x)


def _near(power):
    return lambda x: _signed(x, 2**power + torch.randint(-4, 5, x.shape))


INPUTS = {
    torch.float32: {
        "normal": lambda x: torch.randn(x.shape),
        "0 to 1": lambda x: torch.rand(x.shape),
        "ties": lambda x: _among(x, 0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, -2.5, 2, 3),
        "tiny": _decades(-12, -6),
        "large": _decades(1, 2.5),
        "huge": _decades(18, 30),
        "-inf": lambda x: _sprinkled(-math.inf)(x * 30),
        "inf": _sprinkled(math.inf, -math.inf),
        "NaN": _sprinkled(math.nan),
    },
    torch.int64: {
        "small": lambda x: torch.randint(-4, 5, x.shape),
        "positive": lambda x: torch.randint(1, 70, x.shape),
        "not 0": lambda x: _signed(x, torch.randint(1, 10, x.shape)),
        "2^24": _near(24),
        "2^31": _near(31),
        "2^53": _near(53),
        "any size": lambda x: _signed(x, (torch.randint(2**62, x.shape) >> torch.randint(62, x.shape)) + 1),
    },
}


@functools.cache
def operators():
    """By name. The database reseeds around random operators, which would hide that they are random."""
    from torch.testing._internal import common_methods_invocations as database

    database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    return {".".join(filter(None, (each.name, each.variant_test_name))): each for each in database.op_db}


class Model(torch.nn.Module):
    """One sample. Its tensors are the inputs, and its other arguments are fixed."""

    def __init__(self, function, sample):
        super().__init__()
        leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))

        def call(tensors):
            given = iter(tensors)
            filled = [next(given).clone() if torch.is_tensor(x) else x for x in leaves]
            first, args, kwargs = tree_unflatten(filled, tree)
            return function(first, *args, **kwargs)

        self.call = call
        self.eval()

    def forward(self, *tensors):
        return self.call(tensors)


@dataclass
class Case:
    """`varied` says which tensors hold values. The others hold indices or sizes."""

    operator: object
    sample: object
    dtype: torch.dtype
    varied: list

    def __post_init__(self):
        self.model, self.example = Model(self.operator.op, self.sample), _tensors(self.sample)

    def inputs(self):
        yield "example", self.example
        for kind, draw in INPUTS[self.dtype].items():
            torch.manual_seed(len(kind))
            tensors = [draw(x) if varies else x for x, varies in zip(self.example, self.varied, strict=True)]
            if (place := SORTED_OPERANDS.get(self.operator.name)) is not None:
                tensors[place] = tensors[place].nan_to_num(0, math.inf, -math.inf).sort().values
            if self._is_defined_at(tensors[0]):
                yield kind, tensors

    def _is_defined_at(self, x):
        target = CASTS_TO_INTEGERS.get(self.operator.name)
        if target and x.is_floating_point():
            return bool(((x >= torch.iinfo(target).min) & (x <= torch.iinfo(target).max)).all())
        return self.operator.name not in SIZED_BY_VALUES or bool((x < 2**20).all())

    def __str__(self):
        def brief(value):
            return f"{str(value.dtype)[6:]}{list(value.shape)}" if torch.is_tensor(value) else value

        leaves, tree = tree_flatten((self.sample.input, *self.sample.args, self.sample.kwargs))
        return str(tree_unflatten(list(map(brief, leaves)), tree))[:300]


def _tensors(sample):
    return tuple(x.detach() for x in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(x))


def _samples(operator, dtype):
    if dtype not in operator.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    return list(itertools.islice(operator.sample_inputs("cpu", dtype, set_seed=False), MOST_SAMPLES_SEEN))


def cases_of(operator, dtype):
    """In a seeded order, with those that have a scalar or an empty input last."""
    samples = _samples(operator, dtype)
    as_floats = samples if dtype == torch.float32 else _samples(operator, torch.float32)
    cases = []
    for number, sample in enumerate(samples):
        tensors = _tensors(sample)
        twins = _tensors(as_floats[number]) if len(as_floats) == len(samples) else ()
        if len(twins) == len(tensors):
            holds_values = [twin.is_floating_point() for twin in twins]
        else:
            holds_values = [not as_floats or place == 0 for place in range(len(tensors))]
        if tensors and all(x.layout == torch.strided for x in tensors):
            varied = [x.dtype == dtype and holds for x, holds in zip(tensors, holds_values, strict=True)]
            cases.append(Case(operator, sample, dtype, varied))
    order = torch.randperm(len(cases), generator=torch.Generator().manual_seed(0)).tolist()
    return sorted((cases[number] for number in order), key=lambda case: case.example[0].numel() < 2)


def _outputs(result):
    leaves = (torch.as_tensor(x).cpu() for x in tree_leaves(result) if x is not None)
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in leaves]


def _in_pytorch(model, tensors):
    """None where PyTorch raises."""
    try:
        return _outputs(model(*tensors))
    except Exception:
        return None


def _close(got, want, tolerance, elementwise):
    got, want = got.double(), want.double()
    scale = want.abs().nan_to_num(0, 0)
    scale = scale if elementwise or not scale.numel() else scale.max()
    return ((got - want).abs() <= tolerance * (scale + 0.01)) | (got == want) | (got.isnan() & want.isnan())


def difference(case, tensors, expected, actual, tolerance):
    """None for a right result. Otherwise the worst wrong element: its place in `opinfo.HARMS`, and its text."""
    if [(x.shape, x.dtype) for x in expected] != [(x.shape, x.dtype) for x in actual]:
        return 0, f"gives {[(x.dtype, *x.shape) for x in actual]} for {[(x.dtype, *x.shape) for x in expected]}"
    precise = _in_pytorch(case.model, [x.double() if x.is_floating_point() else x for x in tensors])
    if precise is None or [x.shape for x in precise] != [x.shape for x in expected]:
        precise = expected
    name, elementwise = case.operator.name, "Ufunc" in type(case.operator).__name__
    has_ties = name in ANY_INDEX_OF_A_TIE and tensors[0].nan_to_num().unique().numel() < tensors[0].numel()
    found = []
    for number, (want, exact, got) in enumerate(zip(expected, precise, actual, strict=True)):
        if has_ties and (number or name == "argsort") and not case.sample.kwargs.get("stable"):
            continue
        if want.is_floating_point():
            right = _close(got, want, tolerance, elementwise)
            right |= _close(got, exact.to(want.dtype), tolerance, elementwise)
            if not elementwise:  # Whether terms that overflow sum to inf, -inf or NaN depends on their order.
                right |= exact.isfinite() & ~want.isfinite() & ~got.isfinite()
        else:
            right = got == want
        for harm, wrong in enumerate((~right & got.isfinite(), ~right & want.isfinite(), ~right)):
            if wrong.any():
                at = tuple(wrong.nonzero()[0].tolist())
                operands = [x.expand(want.shape)[at].item() for x in tensors] if elementwise else ""
                found.append((harm, f"output {number} has {got[at].item()} for {want[at].item()} {operands}"))
    return min(found, default=None)


def _is_random(case):
    """`rrelu` draws only for negative numbers, so the example is also tried negated."""
    state = torch.get_rng_state()
    for sign in (1, -1):
        _in_pytorch(case.model, [x * sign if x.is_floating_point() else x for x in case.example])
    return not torch.equal(state, torch.get_rng_state())


def check(case, options, tolerance):
    """Converts a sample and calls it with each kind of input. None if PyTorch raises on the sample itself."""
    if _in_pytorch(case.model, case.example) is None:
        return None
    row = {"sample": str(case), "outcome": "right", "wrong": {}, "refused": {}}
    if _is_random(case):
        return {**row, "outcome": "random"}
    try:
        fast = t2e.convert(case.model, case.example, fallback="error", cache=False, progress=False, **options)
    except t2e.Error as error:
        return {**row, "outcome": "refused", "refused": {"example": f"{type(error).__name__}: {error}"[:400]}}
    for kind, tensors in case.inputs():
        if (expected := _in_pytorch(case.model, tensors)) is None:
            continue
        try:
            actual = _outputs(fast(*tensors))
            fast.synchronize()
        except t2e.Error as error:
            row["refused"][kind] = str(error)[:200]
            continue
        if problem := difference(case, tensors, expected, actual, tolerance):
            row["harm"] = min(row.get("harm", problem[0]), problem[0])
            row["wrong"][kind] = problem[1]
    outcome = "wrong" if row["wrong"] else "refused" if row["refused"] else "right"
    return {**row, "outcome": outcome, "exporter": fast.report.exporter, "on": fast.report.verified_on}


def sweep(name, samples, options, tolerance):
    """An operator's results: on this many float32 samples, and on half as many int64 ones."""
    operator, rows = operators()[name], []
    if operator.name in UNINITIALISED:
        return rows
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype, left in ((torch.float32, samples), (torch.int64, samples / 2)):
            for case in cases_of(operator, dtype):
                if left > 0 and (row := check(case, options, tolerance)):
                    rows.append(row)
                    left -= 1 if row.get("exporter") == "torchscript" else SLOW_SAMPLE
    return rows
