import numpy as np
import pytest

from torch2engine._verify.compare import compare_draws, compare_outputs
from torch2engine._verify.ties import Ties

TOLERANCE = 5e-3


def passes(expected, actual, **ties):
    verdicts = compare_outputs(expected, actual, TOLERANCE, True, lambda: Ties(TOLERANCE, **ties))
    return not any(verdict.problem for verdict in verdicts)


def detections(count):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 900, (count, 2))
    scores = np.linspace(0.99, 0.05, count)
    scores[4] = scores[3]
    return [
        np.hstack([corners, corners + 100]).astype(np.float32),
        random.integers(1, 5, count),
        scores.astype(np.float32),
    ]


@pytest.mark.parametrize("count", [8, 1000])
@pytest.mark.parametrize("row", [0, 3, -1])
def test_a_hundredth_of_a_pixel_passes_and_a_hundred_pixels_fail(count, row):
    expected = detections(count)
    expected[2][-1] = 0
    assert passes(expected, [expected[0] + 0.01, *expected[1:]])
    moved = expected[0].copy()
    moved[row, 0] += 100
    assert not passes(expected, [moved, *expected[1:]], ranks=True, overlaps={0.5})


def test_tied_detections_may_swap_but_others_may_not():
    expected = detections(8)
    swapped = [array[[0, 1, 2, 4, 3, 5, 6, 7]] for array in expected]
    assert passes(expected, swapped, ranks=True)
    assert not passes(expected, swapped)
    assert not passes(expected, [array[::-1] for array in expected], ranks=True)


def test_a_detection_may_be_missing_only_at_the_threshold():
    expected = detections(30)
    assert passes(expected, [array[:-1] for array in expected], ranks=True)
    assert not passes(expected, [array[1:] for array in expected], ranks=True)
    assert not passes(expected, [array[:0] for array in expected], ranks=True)


@pytest.mark.parametrize(("shift", "excused"), [(100 / 3, True), (60, False)])
def test_a_box_that_nms_decided_by_a_hair(shift, excused):
    actual = detections(20)
    actual[0][6] = actual[0][0] + [shift, 0, shift, 0]
    assert passes([np.delete(array, 6, 0) for array in actual], actual, ranks=True, overlaps={0.5}) is excused


def test_a_row_may_come_or_go_only_if_it_does_so_in_a_nudged_original():
    def without(*rows):
        return [np.delete(array, rows, 0) for array in detections(30)]

    def excused(actual, *nearby):
        return passes(without(7), actual, ranks=True, nearby=[lambda outputs=outputs: outputs for outputs in nearby])

    assert not excused(without(12))
    assert excused(without(12), (), without(12))
    assert excused(without(12), without(), without(7, 12))
    assert not excused(without(12), without(13))
    assert not excused(without(12), without(7, 12))
    assert not excused(without(7, 12), without(*range(20)))
    boxes, labels, scores = without(12)
    assert not excused([boxes * 1.01, labels, scores], without(12))


def test_nan_and_infinity_must_be_in_the_same_places():
    expected = np.array([1, np.nan, np.inf, -np.inf], np.float32)
    assert passes([expected], [expected.copy()])
    for other in (
        [1, 0, np.inf, -np.inf],
        [1, np.nan, np.inf, np.inf],
        [np.nan, np.nan, np.inf, -np.inf],
        [2, np.nan, np.inf, -np.inf],
    ):
        assert not passes([expected], [np.array(other, np.float32)])


def test_a_mask_value_does_not_hide_the_other_elements():
    lowest = np.finfo(np.float32).min
    assert not passes([np.array([lowest, 1, 2], np.float32)], [np.array([lowest, 5, 2], np.float32)])


def test_integers_are_exact_but_for_as_many_as_there_were_ties():
    expected = np.arange(100)
    actual = np.where(expected < 2, 50, expected)
    assert [passes([expected], [actual], near=near) for near in (0, 1, 2)] == [False, False, True]
    assert not passes([expected], [expected[::-1]], near=100)


def test_random_outputs():
    random = np.random.default_rng(0)
    signal = random.standard_normal(3000)
    draws = [signal + 0.1 * random.standard_normal(3000) for _ in range(7)]
    assert not compare_draws(draws[:6], draws[6]).problem
    for wrong in (signal, draws[6][::-1], draws[6] + 0.2, draws[6][1:], draws[6] * np.nan):
        assert compare_draws(draws[:6], wrong).problem
