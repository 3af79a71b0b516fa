import pytest
import torch
import torch.nn.functional as F

import torch2engine as t2e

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


@pytest.mark.parametrize(
    "function",
    [
        lambda x, empty: x.take(empty.long()),
        lambda x, empty: empty.view(0, 6).unflatten(1, (2, 3)),
        lambda x, empty: empty.reshape(-1, len(x)),
    ],
)
def test_reshaping_an_empty_tensor_does_not_end_the_process(function):
    assert_converts(lambda x, empty: (x + 1, function(x, empty)), (torch.randn(3), torch.randn(0)))


@pytest.mark.parametrize(("opset", "function"), [(13, lambda x: x.view(0, 1)), (20, lambda x: F.pixel_unshuffle(x, 1))])
def test_such_a_reshape_that_the_exporter_cannot_write_is_refused(opset, function):
    with pytest.raises(t2e.ExportError, match="cannot express"):
        assert_converts(function, torch.randn(1, 0, 1, 1), exporter="torchscript", opset=opset)
