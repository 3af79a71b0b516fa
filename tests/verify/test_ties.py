"""A tie excuses only what it can change. Each test runs with PyTorch as the reference, and with an ONNX model."""

import contextlib
import io

import numpy as np
import onnx
import pytest
import torch
import torchvision

from torch2engine._core.options import Options
from torch2engine._export.describe import described
from torch2engine._verify.ranges import RoundingSimulator
from torch2engine._verify.verifier import MismatchError

from ..helpers import module

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["PyTorch", "ONNX"])
def check(request):
    """`check(function, x)` gives the function's outputs, and a test of whether others would pass for them."""

    def start(function, x):
        model = module(lambda self, x: function(x))
        if request.param == "ONNX":
            torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False, input_names=["x"])
            model = onnx.load_from_string(file.getvalue())
        source = stack.enter_context(described(model, x, None, Options(backend="onnxruntime")))
        (sample,) = source.verifier.sample_inputs(source.engine_spec)

        def passes(*outputs):
            arrays = [np.asarray(got, want.dtype) for got, want in zip(outputs, sample.expected, strict=True)]
            try:
                source.verifier.compare(lambda _: arrays, sample, source.engine_spec, [1e-3] * len(arrays))
            except MismatchError:
                return False
            return True

        return [array.copy() for array in sample.expected], passes

    with contextlib.ExitStack() as stack:
        yield start


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def scores(rows=4, length=12):
    """Each row descends in clear steps, but for a near-tie between places 0 and 1 of the first."""
    x = torch.linspace(1, 0.1, length) + torch.arange(rows)[:, None] / 10
    x[0, 1] = x[0, 0] - 1e-5
    return x


def test_ties_in_a_sort_do_not_excuse_an_argmax_beside_it(check):
    (values, best), passes = check(lambda x: (x.relu().sort().values, x.argmax(-1)), torch.randn(8, 16))
    assert passes(values, best)
    assert not passes(values, np.full_like(best, -999))
    assert not passes(values, changed(best, 0, (best[0] + 1) % 16))


@pytest.mark.parametrize("label", [lambda index: index, lambda index: index * 7 + 3])
def test_an_argmax_may_pick_only_a_tied_value(check, label):
    (best,), passes = check(lambda x: label(x.argmax(1)), scores())
    assert passes(changed(best, 0, label(1)))
    for row, index in ((0, 2), (0, 12), (0, -11), (1, 1)):
        assert not passes(changed(best, row, label(index)))


def test_equal_values_may_be_sorted_in_any_order_but_each_index_comes_once(check):
    x = torch.cat([torch.tensor([3.0, 2.0]), torch.zeros(38)])
    (values, order), passes = check(lambda x: tuple(x.sort(descending=True)), x)
    assert passes(values, [0, 1, *order[:1:-1]])
    for wrong in (changed(order, -1, -999), changed(order, -1, order[-2]), [1, 0, *order[2:]]):
        assert not passes(values, wrong)


def test_a_top_k_may_end_with_any_of_the_tied_values(check):
    x = torch.cat([torch.tensor([3.0, 2.0]), torch.ones(30), torch.zeros(8)])
    (chosen,), passes = check(lambda x: x.topk(3).indices, x)
    assert [passes([0, 1, last]) for last in (2, 17, 31, 32)] == [True, True, True, False]
    assert not passes(chosen[::-1])


def test_a_close_comparison_changes_only_its_own_element(check):
    x = torch.tensor([0.9, 0.50001, 0.1, 0.8, 0.49999, 0.2])
    (mask, count, other), passes = check(lambda x: ((x > 0.5).flip(0), (x > 0.5).sum(), (x > 0.85).sum()), x)
    assert passes(changed(mask, 4, False), count, other)
    assert not passes(changed(mask, 0, True), count, other)
    assert [passes(mask, number, other) for number in (1, 2, 4, 5, 99)] == [False, True, True, False, False]
    assert not passes(mask, count, other + 1)


@pytest.mark.parametrize("rounded", [lambda x: x.floor().long(), lambda x: x.to(torch.int32)])
def test_a_rounding_changes_only_elements_beside_a_whole_number(check, rounded):
    x = torch.tensor([2.99999, 1.5, 0.4])
    (whole, single), passes = check(lambda x: (rounded(x).clamp(0, 9), rounded(x[1])), x)
    assert passes([3, 1, 0], single)
    assert not any(passes(wrong, single) for wrong in ([1, 1, 0], [4, 1, 0], [2, 2, 0], [2, 0, 0]))
    assert not any(passes(whole, single + step) for step in (1, -1))


def test_a_scalar_may_turn_beside_another_scalar(check):
    (best, value), passes = check(lambda x: (x.argmax(), x.max()), scores()[0])
    assert [passes(index, value) for index in (best, 1, 2)] == [True, True, False]


def test_near_ties_excuse_at_most_one_element_in_twenty(check):
    (mask,), passes = check(lambda x: x > 0.5, torch.full((100,), 0.50001))
    assert [passes(changed(mask, slice(count), False)) for count in (5, 6)] == [True, False]


@pytest.mark.parametrize("rows", [2, 4])
def test_only_what_a_top_k_selects_may_change_order_and_only_at_tied_scores(check, rows):
    features = torch.randn(12, 3)
    (chosen, other), passes = check(
        lambda x: (features[x.topk(6).indices] * x[:, 5:6, None], x[:, :6] ** 9), scores(rows)
    )
    assert passes(changed(chosen, (0, [0, 1]), chosen[0, [1, 0]]), other)
    assert not passes(changed(chosen, (0, [2, 3]), chosen[0, [3, 2]]), other)
    assert not passes(changed(chosen, (1, [0, 1]), chosen[1, [1, 0]]), other)
    assert not passes(chosen[::-1], other)
    assert not passes(chosen, other[::-1])


def test_tied_rows_may_swap_where_each_place_adds_a_query_of_its_own(check):
    features, queries, x = torch.randn(40, 8), torch.randn(20, 8), scores(1, 40)
    x[0, 6:8], x[0, 20] = x[0, 5] - torch.tensor([1e-5, 2e-5]), x[0, 19] - 1e-5

    def decode(order):
        rows = features[order] + queries
        return rows + 0.01 * rows.mean(1, keepdim=True), rows.sum(-1)

    def in_order(*changes):
        order = torch.arange(20)
        for place, index in changes:
            order[place] = index
        return decode(order[None])

    _, passes = check(lambda x: decode(x.topk(20).indices), x)
    swapped = in_order((0, 1), (1, 0))
    assert passes(*swapped)
    assert passes(*in_order((5, 7), (6, 5), (7, 6), (19, 20)))
    assert not passes(*in_order((2, 3), (3, 2)))
    assert not passes(*in_order((0, 1)))
    assert not passes(swapped[0], in_order()[1])
    assert not passes(changed(swapped[0].numpy(), (0, 0, 3), 9), swapped[1])


def test_the_order_is_read_from_outputs_that_pass_as_rows(check):
    """Each layer's rows are stacked along another axis, and only the first layer's still show the queries."""
    features, queries, order = torch.randn(12, 8), torch.randn(6, 8), torch.tensor([[1, 0, 2, 3, 4, 5]])

    def decode(order):
        return features[order], torch.stack([features[order] + queries, features[order]], 1)

    _, passes = check(lambda x: decode(x.topk(6).indices), scores(1))
    assert passes(*decode(order))
    assert not passes(*decode(order.flip(1)))


def test_rows_from_several_top_ks_may_swap_at_a_tie(check):
    features = torch.randn(12, 3)
    (rows,), passes = check(lambda x: torch.cat([features[x[n].topk(4).indices] + n for n in (1, 0)]), scores())
    assert passes(rows[[0, 1, 2, 3, 5, 4, 6, 7]])
    assert not passes(rows[[1, 0, 2, 3, 4, 5, 6, 7]])


def test_a_tie_is_followed_through_a_write_in_place(check):
    def function(x):
        best = torch.zeros(2, 4, dtype=torch.long)
        best[1] = x.argmax(1)
        return best

    (best,), passes = check(function, scores())
    assert passes(changed(best, (1, 0), 1))
    assert not passes(changed(best, (0, 0), 1))


def test_a_label_may_not_move_without_its_box(check):
    boxes, labels = torch.randperm(12)[:, None] * 20.0 + torch.tensor([0, 0, 9, 9]), torch.arange(12) + 5

    def detect(x):
        kept = torchvision.ops.nms(boxes, x[0], 0.5)
        return boxes[kept], labels[kept]

    swap = [1, 0, *range(2, 12)]
    for function in (detect, lambda x: (boxes[(order := x[0].topk(12).indices)], labels[order])):
        (found, names), passes = check(function, scores())
        assert passes(found[swap], names[swap])
        assert not passes(found, changed(names, 0, names[1]))
        assert not passes(found[::-1], names[::-1])


def test_the_noise_that_stands_for_float16_sums_is_bounded_and_draws_no_random_numbers():
    model, x = torch.nn.Linear(64, 256).requires_grad_(False), torch.randn(32, 64)
    state, results = torch.get_rng_state(), []
    for noise in (0, 3e-3):
        with RoundingSimulator(model, "float16", None, noise).watching():
            results.append(model(x))
    change = (results[1] / results[0] - 1)[results[0].abs() > 1e-2]
    assert change.abs().max() < 4e-3
    assert 1.5e-3 < change.std() < 2e-3
    assert abs(change.mean()) < 1e-4
    assert torch.equal(state, torch.get_rng_state())
