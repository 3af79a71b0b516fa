"""Which inputs are tried and how closely each output is compared, shown by graphs with a mistake."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._core.calls.probes import padded_calls, permuted_calls, scattered_sizes
from torch2engine._core.calls.spec import EngineSpec, TensorSpec
from torch2engine._core.options import Options
from torch2engine._export.describe import described
from torch2engine._verify.findings import warnings_for
from torch2engine._verify.more_sizes import MoreSizes
from torch2engine._verify.tolerances import output_tolerances
from torch2engine._verify.verifier import MismatchError

from ..helpers import assert_same, graph, linear, module

QUICK = {"backend": "onnxruntime", "exporter": "torchscript", "fallback": "error"}


def convert_with_mistake(right, wrong, *example, parts=None, **options):
    """Converts a module that computes `wrong` while it is exported."""
    model = module(lambda self, *args: (wrong if torch.jit.is_tracing() else right)(*args), **parts or {})
    return t2e.convert(model, example, **QUICK, **options)


def test_ties_behind_one_output_do_not_excuse_another():
    def outputs(pick):
        return lambda x: (pick(x, 1), x.relu().sort(1).values)

    with pytest.raises(t2e.VerificationError, match="'output.0' differs in 8 of 8"):
        convert_with_mistake(outputs(torch.argmax), outputs(torch.argmin), torch.randn(8, 16))


def test_the_check_of_each_element_scales_with_a_tolerance_of_ones_own():
    spike, x = torch.zeros(512, 512), torch.rand(512, 512)
    spike[0, 0] = 0.2
    with pytest.raises(t2e.VerificationError, match="in one element"):
        convert_with_mistake(torch.clone, spike.add, x, tolerance=1e-3)
    assert convert_with_mistake(torch.clone, spike.add, x, tolerance=0.05).report.tolerance == 0.05


def test_a_coarse_type_in_one_output_does_not_loosen_another():
    def outputs(gain):
        return lambda x: (torch.fake_quantize_per_tensor_affine(x, 0.05, 0, -128, 127), x.half() * 2, x.exp() * gain)

    x = torch.randn(4, 8)
    with pytest.raises(t2e.VerificationError, match=r"'output.2' .* above the tolerance of 0.001\b"):
        convert_with_mistake(outputs(1), outputs(1.005), x)
    right = t2e.export_onnx(module(lambda self, x: outputs(1)(x)), x, exporter="torchscript")
    assert output_tolerances(right, tf32=True) == (0.15, 1e-2, 5e-3)


def test_a_size_taken_from_a_coarse_value_does_not_loosen_an_output():
    model = graph("""g (float[n, 4] x) => (float16[n, 4] h, float[n, 4] y, float[n, 4] z) {
        h = Cast<to=10>(x)  s = Shape(h)  y = Reshape(x, s)  z = Cast<to=1>(h)
    }""")
    calls = [{"x": np.ones((n, 4), np.float32)} for n in (2, 3)]
    with described(model, None, calls, Options(backend="onnxruntime")) as source:
        assert output_tolerances(source.exporters["onnx"](None), tf32=False) == (1e-2, 1e-3, 1e-2)


def test_ids_frozen_into_a_static_graph_are_caught():
    table, ids = nn.Embedding(9, 4), torch.tensor([[1, 2, 3, 4]])
    frozen = ids.clone()
    with pytest.raises(t2e.VerificationError, match="On ids in another order"):
        convert_with_mistake(table, lambda ids: table(frozen + 0 * ids), ids, parts={"table": table})


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_a_dropped_mask_is_caught_though_no_sample_is_padded(dtype):
    def right(x, mask):
        return (x * mask).sum(1)

    example = torch.randn(2, 6), torch.ones(2, 6, dtype=dtype)
    with pytest.raises(t2e.VerificationError, match="On a padded mask"):
        convert_with_mistake(right, lambda x, mask: (x + 0 * mask).sum(1), *example)
    assert "a padded mask" in convert_with_mistake(right, right, *example).report.checked


def test_a_graph_may_refuse_changed_integers():
    model, x = module(lambda self, x, mask: x + 1 if mask.all() else x * mask), torch.randn(2, 6)
    report = t2e.convert(model, (x, torch.ones(2, 6, dtype=torch.bool)), **QUICK).report
    assert report.unchecked[0].startswith("a padded mask: it was refused")


def test_what_counts_as_ids_and_as_a_mask():
    call = {
        "ids": np.array([[5, 3, 9, 4, 7, 8]]),
        "positions": np.arange(6)[None],
        "offsets": np.array([0, 2, 4]),
        "types": np.zeros((1, 6), int),
        "data": np.ones((1, 6), np.float32),
        "mask": np.array([[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]], np.float32),
        "padding": np.zeros((1, 6), bool),
    }
    spec = EngineSpec(tuple(TensorSpec(name, a.dtype.name, a.shape) for name, a in call.items()), ())

    def changes(make):
        pairs = (zip(call, arrays, strict=True) for arrays in make(spec, list(call.values())))
        return [{name: a.tolist() for name, a in each if not np.array_equal(a, call[name])} for each in pairs]

    (permuted,) = changes(permuted_calls)
    assert list(permuted) == ["ids"]
    assert sorted(permuted["ids"][0]) == [3, 4, 5, 7, 8, 9]
    mask = {"mask": [[1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1]]}
    assert changes(padded_calls) == [{**mask, "padding": [[False] * 4 + [True] * 2]}, mask]


def test_an_output_that_zeros_would_pass_for_is_reported():
    report = t2e.convert(module(lambda self, x: (x * 1e-8, x * 1e-5, x * 0)), torch.randn(9), **QUICK).report
    assert [text.partition(".")[2][:32] for text in warnings_for(report)] == ["0 is so small that zeros would p"]


def test_untested_largest_shapes_are_reported():
    model = module(lambda self, x: x + self.table(torch.arange(x.shape[0])), table=nn.Embedding(16, 3))

    def warnings(high):
        axes = {"dynamic_axes": {"x": {0: "n"}}, "profiles": {"n": (2, 4, high)}}
        return warnings_for(t2e.convert(model, torch.randn(4, 3), **axes, **QUICK).report)

    assert warnings(16) == []
    assert warnings(17)[0].startswith("Nothing was verified at the largest shapes (n=17)")


def test_the_last_run_of_a_random_model_is_compared():
    model, x = module(lambda self, x: x + 0.1 * torch.randn_like(x)), torch.randn(2000)
    with described(model, x, None, Options(backend="onnxruntime")) as source:
        verifier, spec = source.verifier, source.engine_spec
        (sample,), run = verifier.sample_inputs(spec), verifier.reference.run

        def compare(last):
            return verifier.compare(run, sample, spec, [1e-3], lambda call, _: iter([run(call), run(call), last]))

        assert "is random" in compare(run(sample.arrays))[0].note
        with pytest.raises(MismatchError, match="is random with a"):
            compare([np.zeros(2000, np.float32)])


# More sizes


def is_prime(number):
    return number > 1 and all(number % factor for factor in range(2, number))


def test_further_sizes_are_seeded_new_inside_the_profiles_and_often_prime():
    profiles, done = [{"b": (1, 1, 1), "n": (1, 8, 256)}, {"b": (2, 4, 9), "n": (300, 400, 5000)}], [{"b": 1, "n": 131}]
    sizes = list(scattered_sizes(profiles, done))
    assert sizes == list(scattered_sizes(profiles, done))
    assert len({(each["b"], each["n"]) for each in sizes + done}) == len(sizes) + 1
    assert all((s["b"] == 1 and 2 <= s["n"] <= 256) or (2 <= s["b"] <= 9 and 300 <= s["n"] <= 5000) for s in sizes)
    first = [each["n"] for each in sizes[:6]]
    assert all(map(is_prime, first[:2]))
    assert [n % 2 for n in first[2:]] == [1, 1, 0, 0]


def test_further_sizes_end_with_a_small_range():
    assert sorted(each["n"] for each in scattered_sizes([{"n": (1, 2, 6)}], [{"n": 6}])) == [2, 3, 4, 5]
    assert list(scattered_sizes([{}], [])) == []


class Timer:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize(("elapsed", "cost", "count"), [(100, 0.9, 11), (100, 11, 0), (1000, 11, 9), (1e6, 0.3, 32)])
def test_further_sizes_take_a_tenth_of_the_time(elapsed, cost, count):
    spec, more = EngineSpec((), (), ({"n": (1, 8, 256)},)), MoreSizes(timer := Timer())
    timer.now, taken = elapsed, 0
    for _ in range(1 if count == 32 else 2):  # A second attempt finds the time spent.
        for _ in more.sizes(spec, [], cost):
            timer.now, taken = timer.now + cost, taken + 1
    assert taken == count


@pytest.mark.parametrize("function", [torch.exp, lambda x: x[x[:, 0].relu().topk(2).indices] + x.floor().sum()])
def test_a_fault_at_prime_sizes_is_found_and_a_retry_cannot_stop_short_of_it(function):
    """The stand-in for the engine is the model itself, with a fault at the primes above the samples' sizes."""
    axes = Options(backend="onnxruntime", dynamic_axes={"x": {0: "n"}}, profiles={"n": (2, 4, 94)})
    with described(module(lambda self, x: function(x)), torch.randn(4, 300), None, axes) as source:
        verifier, exported = source.verifier, source.exporters["torchscript"](None)

        def run(arrays):
            return [output * (2 if len(arrays[0]) > 4 and is_prime(len(arrays[0])) else 1) for output in right(arrays)]

        right, more = verifier.reference.run, MoreSizes(timer := Timer())
        assert len(verifier.verify(run, exported, more_sizes=more).checked) == 4
        for timer.now in (1e6, 0):
            with pytest.raises(MismatchError, match="On a further size"):
                verifier.verify(run, exported, more_sizes=more)
        timer.now = 1e6
        assert len(verifier.verify(right, exported, more_sizes=more).checked) > 30


def test_a_mismatch_behind_a_tie_at_a_further_size_must_show_on_other_data_too():
    axes = Options(backend="onnxruntime", dynamic_axes={"x": {0: "n"}}, profiles={"n": (2, 4, 94)})
    with described(module(lambda self, x: x.floor()), torch.randn(4, 300), None, axes) as source:
        verifier, exported, calls = source.verifier, source.exporters["torchscript"](None), itertools.count()

        def run(arrays):
            return [np.floor(arrays[0]) + (next(calls) == 3)]

        more = MoreSizes(timer := Timer())
        timer.now = 1e6
        (note,) = verifier.verify(run, exported, more_sizes=more).notes
        assert note.startswith("On a further size")


@pytest.mark.gpu
def test_an_engine_is_probed_at_further_sizes(monkeypatch):
    monkeypatch.setattr("torch2engine._verify.more_sizes._SHARE", 1e6)
    model, axes = linear(), {"dynamic_axes": {"x": {0: "n"}}, "profiles": {"n": (1, 2, 7)}}
    fast = t2e.convert(model, torch.randn(2, 4), fallback="error", **axes)
    assert sum(label.startswith("a further size") for label in fast.report.checked) == 3
    x = torch.randn(3, 4)
    assert_same(model(x), fast(x))
