"""Each case makes a user's mistake, and then does what the message says."""

import linecache
import random
import re
import time
import warnings

import onnx
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._build.rewrites import catalog
from torch2engine._export import decomposing

from .helpers import assert_same, graph, linear, module, net

OPTIONS = {"backend": "onnxruntime", "simplify": False, "cache": False}
FOR_MODULES = {**OPTIONS, "exporter": "torchscript", "fallback": "error"}
CASES = []


def says(pattern, marks=()):
    """Registers a function of `fixed`. Its message matches `pattern` if that is False, and it works if that is True."""
    return lambda case: CASES.append(pytest.param(case, pattern, id=case.__name__, marks=marks)) or case


def convert(model, *example, **options):
    return t2e.convert(model, *example, **{**FOR_MODULES, **options})


def check(model, fast, *args, tolerance=1e-4, **kwargs):
    with torch.no_grad():
        assert_same(model(*args, **kwargs), fast(*args, **kwargs), tolerance)


def converts(function, *args, **options):
    model = function if isinstance(function, nn.Module) else module(lambda self, *given: function(*given))
    check(model, convert(model, args, **options), *args)


def rows(count):
    return torch.randn(count, 4)


# The arguments of convert.


@says(r"Put it in a list: samples=\[that\]")
def one_sample(fixed):
    converts(linear(), rows(2), samples=[rows(3)] if fixed else rows(3))


@says(r"put it in a tuple: \(mapping,\)")
def mapping_as_an_argument(fixed):
    model, levels = module(lambda self, levels: levels[0] + 1), {0: rows(2)}
    check(model, convert(model, (levels,) if fixed else levels), levels)


@says(r"For torch2trt's \[x\], pass x")
def list_around_the_example(fixed):
    model, x = linear(), rows(2)
    check(model, convert(model, x if fixed else [x]), x)


@says("dynamic_axes leaves it fixed. Add it there")
def axis_left_out(fixed):
    converts(torch.relu, rows(2), samples=[torch.randn(3, 5)], dynamic_axes={"given.0": [0, 1] if fixed else [0]})


@says("Load its weights, or call it once")
def lazy_parameters(fixed):
    model = nn.LazyLinear(3).eval()
    if fixed:
        model(rows(2))
    converts(model, rows(2))


@says("pass backend='onnxruntime' instead")
def cpu_as_the_device(fixed):
    converts(linear(), rows(2), **({"backend": "onnxruntime"} if fixed else {"backend": "auto", "device": "cpu"}))


@says("Leave exporter or opset out")
def opset_too_new(fixed):
    converts(linear(), rows(2), opset=None if fixed else 23)


@says("Pass a larger timeout=")
def export_out_of_time(fixed):
    def slow_to_trace(x):
        for _ in range(30 * torch.jit.is_tracing()):
            time.sleep(0.01)
        return x + 1

    converts(slow_to_trace, rows(2), timeout=60 if fixed else 0.15)


@says("Give an example or profiles")
def onnx_axis_of_unknown_size(fixed):
    model, x = graph("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"), rows(3)
    check(torch.relu, t2e.convert(model, profiles={"n": (1, 2, 4)} if fixed else None, **OPTIONS), x)


# The model's code.


@says(r"in place \(aten::add_ at .*test_remedies.py:\d+\).*Clone it first")
def write_into_an_input(fixed):
    converts(lambda x: (x.clone() if fixed else x).add_(1), rows(2))


@says("pass state in as an argument and return the new state")
def write_into_a_parameter(fixed):
    if fixed:
        converts(lambda x, total: (x + total, total + 1), rows(2), torch.zeros(4))
    else:
        converts(net(lambda self, x: x + self.total.add_(1), total=nn.Parameter(torch.zeros(4))), rows(2))


@says("take random numbers from torch")
def random_numbers_from_python(fixed):
    fast = convert(module(lambda self, x: x + (torch.rand_like(x) if fixed else random.random())), torch.zeros(999))
    assert fast(torch.zeros(999)).mean() == pytest.approx(0.5, abs=0.1)


@says("return the result as one")
def no_tensor_in_the_result(fixed):
    converts(lambda x: x.sum() if fixed else x.sum().item(), rows(2))


@says("stack lists whose length varies")
def list_that_follows_the_batch(fixed):
    converts(lambda x: torch.stack([x[:, 0], x[:, 1]], 1) if fixed else list(x[:, :2]), rows(2), samples=[rows(3)])


@says(r"test_remedies.py:\d+.*Write this step with other operators.*register_decomposition")
def operator_that_onnx_lacks(fixed):
    if fixed:
        t2e.register_decomposition(torch.special.spherical_bessel_j0)(lambda x: x.sin() / x)
    converts(lambda x: torch.special.spherical_bessel_j0(x), rows(2))


@says(r"test_remedies.py:\d+.*Keep it in a tensor")
def value_read_into_python(fixed):
    converts(lambda x: x * (x.max() if fixed else x.numpy().max().item()), rows(2))


@says(r"test_remedies.py:\d+.*such as torch.where")
def branch_on_values(fixed):
    def forward(x):
        if fixed:
            return torch.where(x.sum() > 0, x * 2, -x)
        return x * 2 if x.sum() > 0 else -x

    converts(forward, -torch.ones(4), samples=[torch.ones(4)])


@says(r"test_remedies.py:\d+.*a profile and samples that all take the same branch")
def branch_on_a_size(fixed):
    profile = {"given.0": [(1, 4), (2, 4), (4 if fixed else 8, 4)]}
    converts(lambda x: x * 2 if x.shape[0] < 5 else -x, rows(2), profiles=profile)


@says("time_budget=0.001 s ran out.*Pass a larger one")
def time_budget_spent(fixed):
    model = module(lambda self, x: torch.special.bessel_j0(self.layer(x)), layer=nn.Linear(4, 4))
    converts(model, rows(2), fallback="torch", time_budget=600 if fixed else 0.001)


@says("use an example that gives larger values")
def result_near_zero(fixed):
    converts(lambda x: x * 2, rows(2) * (1 if fixed else 1e-12))


@says("replace it through torch2engine.register_rewrite", pytest.mark.slow)
def operator_that_tensorrt_lacks(fixed):
    model, x = graph("g (float[2, 4] x) => (float[2, 4] y) { y = acme.Twice(x) }"), rows(2)
    if fixed:
        t2e.register_rewrite("Twice")(lambda node, ops: ops.Mul(node.inputs[0], 2.0))
    check(lambda x: 2 * x, t2e.convert(model, verify=False, simplify=False), x)


@says("Make it return None for a node that it has written")
def rewrite_of_its_own_result(fixed):
    @t2e.register_rewrite("Relu")
    def again(node, ops):
        is_own = node.inputs[0].producer() is not None
        return None if fixed and is_own else ops.Relu(ops.Mul(node.inputs[0], 1.0))

    converts(torch.relu, rows(2))


@says("Cast to int64")
def unsigned_arithmetic(fixed):
    body = f"a = Cast<to = {onnx.TensorProto.INT64 if fixed else onnx.TensorProto.UINT64}>(x) b = ReduceMean(a)"
    model, x = graph(f"g (int64[2] x) => (int64[1] y) {{ {body} y = Cast<to = 7>(b) }}"), torch.tensor([3, 5])
    assert_same(torch.tensor([4]), t2e.convert(model, x, verify=False, **OPTIONS)(x))


# Calls of the converted module.


@says(r"test_remedies.py:\d+.*convert the nn.Module with fallback='torch'")
def call_that_takes_another_branch(fixed):
    model = module(lambda self, x: x * 2 if x.sum() > 0 else -x)
    check(model, convert(model, torch.ones(4), fallback="torch" if fixed else "error"), -torch.ones(4))


@says("Cast it first")
def other_dtype(fixed):
    model, x = linear(), rows(2).double()
    check(model, convert(model, rows(2)), x.float()) if fixed else convert(model, rows(2))(x)


@says("convert with samples that differ there")
def size_of_a_fixed_axis(fixed):
    model = linear()
    check(model, convert(model, rows(2), samples=[rows(3)] * fixed), rows(3))


@says("Convert with profiles or samples that cover this size")
def size_outside_the_profile(fixed):
    model = linear()
    check(model, convert(model, rows(2), profiles={"x": [(1, 4), (2, 4), (9 if fixed else 4, 4)]}), rows(9))


@says("give them different names in dynamic_axes")
def axes_that_were_equal_in_the_samples(fixed):
    model = module(lambda self, x, y: x @ y.T)
    axes = {"x": {0: "n"}, "y": {0: "m"}} if fixed else None
    check(model, convert(model, (rows(2), rows(2)), samples=[(rows(4), rows(4))], dynamic_axes=axes), rows(2), rows(3))


@says("convert with an example that passes it")
def keyword_that_was_not_shown(fixed):
    model, call = module(lambda self, x, **extra: x + sum(extra.values())), {"x": rows(2), "bias": rows(2)}
    check(model, convert(model, call if fixed else rows(2)), **call)


@says("add a call without it to samples=")
def argument_left_out(fixed):
    model = module(lambda self, x, mask=None: x + 1 if mask is None else x * mask)
    check(model, convert(model, (rows(2), rows(2)), samples=[rows(2)] * fixed), rows(2))


@says("Add such a call to samples=")
def new_kind_of_call(fixed):
    model, x = module(lambda self, x, name: getattr(x, name)()), rows(2)
    check(model, convert(model, samples=[(x, "sin"), (x, "cos"), *[(x, "exp")] * fixed]), x, "exp")


@says(r"Use torch.no_grad\(\), or .detach\(\)")
def input_with_gradients(fixed):
    model, x = linear(), rows(2).requires_grad_()
    assert_same(model(x), convert(model, rows(2))(x.detach() if fixed else x))


@says(r"to_dense\(\)")
def sparse_input(fixed):
    model, x = linear(), rows(2).to_sparse()
    assert_same(model(x.to_dense()), convert(model, rows(2))(x.to_dense() if fixed else x))


@says(r"test_remedies.py:\d+.*Convert with a larger max_items")
def more_items_than_the_bound(fixed):
    model = module(lambda self, x: torch.arange(x.sum().ceil().long()))
    check(model, convert(model, torch.ones(3), max_items=60 if fixed else 40), torch.full([3], 15.0))


@says("Convert with a larger max_loop_steps")
def more_steps_than_the_bound(fixed):
    model = graph("""g (float x) => (float[k] y) <bool go = {1}, float one = {1}, float zero = {0}> {
        last, y = Loop("", go, x) <body = step (int64 i, bool c, float old) => (bool d, float new, float seen) {
            new = Sub(old, one)  d = Greater(new, zero)  seen = Identity(new) }> }""")
    fast = t2e.convert(model, torch.tensor(3.0), max_loop_steps=20 if fixed else 8, **OPTIONS)
    assert_same(torch.arange(11.0, -1, -1), fast(torch.tensor(12.0)))


def _overflowing(**options):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)).eval()
    check(model, convert(model, rows(2), **{"precision": "fp16", **options}), rows(2) * 1e6, tolerance=3e-2)


@says("Convert with samples like this input")
def overflow_and_samples(fixed):
    _overflowing(samples=[rows(2) * 1e6] * fixed)


@says("or with precision='bf16'")
def overflow_and_bfloat16(fixed):
    _overflowing(precision="bf16" if fixed else "fp16")


@says("Cast the model, and convert it again")
def cast_of_an_engine(fixed):
    model, x = linear(), rows(2).half()
    fast = convert(model.half(), x) if fixed else convert(model, x.float()).half()
    check(model, fast, x, tolerance=1e-2)


@says(r"use torch2engine.accelerate\(model, run\)")
def submodule_of_an_engine(fixed):
    model, x = linear(), rows(2)
    if fixed:
        with torch.no_grad():
            assert t2e.accelerate(model, lambda: model(x), **FOR_MODULES).report.parts
    assert (model if fixed else convert(model, x)).layer.out_features == 6


# Refits and files.


@says("Convert its nn.Module with refittable=True")
def refit_that_was_not_asked_for(fixed):
    fast, trained = convert(linear(), rows(2), refittable=fixed), linear()
    fast.refit(trained)
    check(trained, fast, rows(2))


@says("Save it with its graph", pytest.mark.gpu)
def refit_without_the_graph(fixed):
    t2e.convert(linear(), rows(2), refittable=True).save("m.t2e", graph=fixed)
    fast, trained = t2e.load("m.t2e"), linear()
    fast.refit(trained)
    check(trained, fast, rows(2), tolerance=5e-3)


@says(r"Pass load\(path, model=the_model\)")
def file_of_a_partial_conversion(fixed):
    model = module(lambda self, x: torch.special.bessel_j0(self.layer(x)), layer=nn.Linear(4, 4))
    convert(model, rows(2), fallback="torch").save("m.t2e")
    check(model, t2e.load("m.t2e", model=model if fixed else None, backend="onnxruntime"), rows(2))


@says(r"Use its save\(path\), and torch2engine.load\(path\)")
def pickled_engine(fixed):
    fast = convert(model := linear(), rows(2))
    fast.save("m.t2e") if fixed else torch.save(fast, "m.t2e")
    check(model, t2e.load("m.t2e", backend="onnxruntime"), rows(2))


@says("ONNX files go to torch2engine.convert")
def onnx_file_given_to_load(fixed):
    onnx.save(graph("g (float[2, 4] x) => (float[2, 4] y) { y = Relu(x) }"), "m.onnx")
    check(torch.relu, t2e.convert("m.onnx", **OPTIONS) if fixed else t2e.load("m.onnx"), rows(2))


@says("Load it into its nn.Module, and pass that")
def checkpoint_given_to_convert(fixed):
    torch.save(linear().state_dict(), "m.pt")
    (model := linear()).load_state_dict(torch.load("m.pt"))
    check(model, convert(model if fixed else "m.pt", rows(2)), rows(2))


# Whole programs.


def _accelerated(model, run):
    engines = t2e.accelerate(model, run, **{**FOR_MODULES, "fallback": "torch"})
    assert engines.report.parts
    return engines


@says(r"Engines run in eval mode, under torch.no_grad\(\)")
def program_in_training_mode(fixed):
    model, x = linear().train(not fixed), rows(2)
    with torch.set_grad_enabled(not fixed):
        _accelerated(model, lambda: model(x))


@says(r"convert again with such a call in `run`.*x: float32\[2, 4\]")
def call_that_run_did_not_make(fixed):
    model, x = linear(), rows(2)
    with torch.no_grad():
        engines = _accelerated(model, lambda: [model(each) for each in (x, *[x[None]] * fixed)])
        model(x[None])
    assert not fixed or not engines.report.missed


@pytest.mark.parametrize(("case", "pattern"), CASES)
def test_the_remedy_works(case, pattern, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def messages(fixed):
        for registry in (catalog, decomposing):
            monkeypatch.setattr(registry, "_registered", [])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", t2e.ConversionWarning)
            try:
                case(fixed)
            except (t2e.Error, AttributeError) as error:
                if fixed:
                    raise
                return str(error)
        return " ".join(str(each.message) for each in caught)

    assert re.search(pattern, messages(False), re.DOTALL)
    assert not re.search(pattern, messages(True), re.DOTALL)


def test_warnings_name_the_users_line_and_the_cause():
    model = module(lambda self, x: torch.special.bessel_j0(self.layer(x)), layer=nn.Linear(4, 4))
    with pytest.warns(t2e.ConversionWarning) as caught, torch.no_grad():
        t2e.convert(model, rows(2), **{**FOR_MODULES, "fallback": "torch"})
        _accelerated(model, lambda: model(torch.ones(2, 4)))
        model.layer(rows(2)[None])
    partial, missed = (each for each in caught if each.category is t2e.ConversionWarning)
    assert re.search(r"bessel_j0 at .*test_remedies.py:\d+", str(partial.message))
    assert "t2e.convert(model" in linecache.getline(partial.filename, partial.lineno)
    assert "model.layer(rows" in linecache.getline(missed.filename, missed.lineno)
