import numpy as np
import pytest

from torch2engine._verify.compare import compare_draws, compare_outputs
from torch2engine._verify.ties import Ties

TOLERANCE = 5e-3


def passes(expected, actual, by_nms=False, nearby=()):
    """With `by_nms`, the outputs are boxes, labels and scores that NMS has kept."""
    ties = Ties(TOLERANCE, nearby=nearby)
    ties.behind = [by_nms and ties.add_suppression(0, expected[0], expected[2], expected[2], 0.5)] * len(expected)
    verdicts = compare_outputs(expected, actual, TOLERANCE, True, lambda: ties)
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
    assert not passes(expected, [moved, *expected[1:]], by_nms=True)


def test_tied_detections_may_swap_but_others_may_not():
    expected = detections(8)
    swapped = [array[[0, 1, 2, 4, 3, 5, 6, 7]] for array in expected]
    assert passes(expected, swapped, by_nms=True)
    assert not passes(expected, swapped)
    assert not passes(expected, [array[::-1] for array in expected], by_nms=True)


def test_a_detection_may_be_missing_only_at_the_threshold():
    expected = detections(30)
    assert passes(expected, [array[:-1] for array in expected], by_nms=True)
    assert not passes(expected, [array[1:] for array in expected], by_nms=True)
    assert not passes(expected, [array[:0] for array in expected], by_nms=True)


@pytest.mark.parametrize(("shift", "excused"), [(100 / 3, True), (60, False)])
def test_a_box_that_nms_decided_by_a_hair(shift, excused):
    actual = detections(20)
    actual[0][6] = actual[0][0] + [shift, 0, shift, 0]
    assert passes([np.delete(array, 6, 0) for array in actual], actual, by_nms=True) is excused


def test_a_row_may_come_or_go_only_if_it_does_so_in_a_nudged_original():
    def without(*rows):
        return [np.delete(array, rows, 0) for array in detections(30)]

    def excused(actual, *nearby):
        return passes(without(7), actual, by_nms=True, nearby=[lambda outputs=outputs: outputs for outputs in nearby])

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


@pytest.mark.parametrize("mask", [np.finfo(np.float32).min, -1e9, -1e4, -1e3, 1e4])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_mask_constant_does_not_hide_the_other_elements(mask, is_added):
    logits = np.random.default_rng(0).uniform(-1, 1, (4, 50)).astype(np.float32)
    masked = np.arange(50) >= 30

    def output(values, where=masked):
        return [np.where(where, np.float32(mask) + (values - 1) * is_added, values)]

    assert passes(output(logits), output(logits * 1.001))
    assert not passes(output(logits), output(logits * 0))
    assert not passes(output(logits), output(logits, np.roll(masked, 1)))


def test_a_large_value_that_is_no_mask_sets_the_scale():
    spectrum = np.zeros((2, 100), np.float32)
    spectrum[:, 0] = 2048
    assert passes([spectrum], [spectrum + 1e-3])


@pytest.mark.parametrize("count", [1, 8, 1000])
def test_scores_beside_boxes_have_their_own_scale(count):
    boxes, _, scores = (array[:count] for array in detections(1000))

    def rows(boxes, scores):
        return [np.column_stack([boxes, scores])]

    assert passes(rows(boxes, scores), rows(boxes + 0.5, scores + 0.002))
    assert not passes(rows(boxes, scores), rows(boxes, 1 - scores))


def test_a_logit_or_a_coordinate_near_zero_is_no_more_exact_than_the_others():
    for row, error in (([9, -7, 1e-4], 0.03), ([3, 200, 640, 480], 1)):
        expected = np.array([row], np.float32)
        assert passes([expected], [expected + error])


def test_a_long_list_may_not_drift_out_of_order():
    expected = detections(1000)
    assert not passes(expected, [array[::-1] for array in expected], by_nms=True)


def test_random_outputs():
    random = np.random.default_rng(0)
    signal = random.standard_normal(3000)
    draws = [signal + 0.1 * random.standard_normal(3000) for _ in range(7)]
    assert not compare_draws(draws[:6], draws[6]).problem
    for wrong in (signal, draws[6][::-1], draws[6] + 0.2, draws[6][1:], draws[6] * np.nan):
        assert compare_draws(draws[:6], wrong).problem
