import pytest
import torch
from torch import nn

import torch2engine as t2e

from ...helpers import QUICK, assert_converts, relative_error


def transformer():
    layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(1000, 64), *layers, nn.Linear(64, 16)).eval()


def test_only_operands_of_varying_size_are_flattened():
    short, long = (torch.randint(1000, (2, length)) for length in (8, 21))
    assert_converts(transformer(), short, long, rewrite="matmul_of_flat_rows")
    assert "matmul_of_flat_rows" not in t2e.convert(transformer(), short, **QUICK).report.rewrites


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "lengths"), [("fp16", (61, 118, 140, 157)), ("fp32", (131, 155))])
def test_the_lengths_at_which_the_batched_form_is_wrong(precision, lengths):
    model = transformer()
    fast = t2e.convert(model, samples=[torch.randint(1000, (2, n)) for n in (8, 256)], precision=precision)
    with torch.no_grad():
        for ids in (torch.randint(1000, (2, length)) for length in lengths):
            assert relative_error(model(ids), fast(ids)) < 1e-2
