import pytest
import torch
import torch.nn.functional as F

from ..helpers import assert_converts


@pytest.mark.parametrize("pool", [lambda x: F.max_pool2d(x, 3, 1, 1), lambda x: F.avg_pool1d(x[0], 2)])
def test_pools_without_a_batch_axis(pool):
    assert_converts(pool, torch.randn(2, 5, 6), torch.randn(2, 7, 8))


def test_histogram_with_values_on_and_beyond_its_edges():
    assert_converts(lambda x: torch.histc(x, 4, 0, 3), torch.tensor([-1, 0, 0.75, 1, 2, 3, 3, 4]), torch.rand(20) * 3)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped matmul")
def test_grouped_matmul_with_an_empty_group():
    weights = torch.randn(3, 8, 16)
    calls = [
        (torch.randn(rows, 8), torch.tensor(ends, dtype=torch.int32)) for rows, ends in ((6, [2, 2, 6]), (9, [0, 5, 9]))
    ]
    assert_converts(lambda rows, ends: F.grouped_mm(rows, weights.to(rows.device), offs=ends), *calls)
