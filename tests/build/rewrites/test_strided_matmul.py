import pytest
import torch
from torch import nn

import torch2engine as t2e
from torch2engine._pipeline.known_faults import has_faulty_matmul

from ...helpers import BATCH, QUICK, assert_converts, assert_same, linear, relative_error


def transformer():
    layers = [nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(1000, 64), *layers, nn.Linear(64, 16)).eval()


def test_only_operands_of_varying_size_are_flattened():
    short, long = (torch.randint(1000, (2, length)) for length in (8, 21))
    assert_converts(transformer(), short, long, rewrite="matmul_of_flat_rows")
    assert "matmul_of_flat_rows" not in t2e.convert(transformer(), short, **QUICK).report.rewrites


@pytest.mark.parametrize(("precision", "is_faulty"), [("fp16", True), ("fp32", False)])
def test_only_16_bit_graphs_keep_the_faulty_form(precision, is_faulty):
    samples = [torch.randint(1000, (2, length)) for length in (8, 21)]
    fast = t2e.convert(transformer(), samples=samples, precision=precision, **QUICK)
    assert has_faulty_matmul(fast._program.parts[0]) == is_faulty


def test_an_engine_with_a_known_fault_checks_its_shapes_unasked(monkeypatch, tmp_path):
    for home in ("_pipeline.convert", "_api.load"):
        monkeypatch.setattr(f"torch2engine.{home}.must_check_shapes", lambda program, gpu: True)
    model, x = linear(), torch.randn(3, 4)
    fast = t2e.convert(model, x[:2], **BATCH, **QUICK)
    fast.save(tmp_path / "model.t2e")
    for each in (fast, t2e.load(tmp_path / "model.t2e", model=linear())):
        assert_same(model(x), each(x))
        assert "each new shape is checked" in str(each.report) and len(each._shape_checks._problems) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "lengths"), [("fp16", (61, 118, 140, 157)), ("fp32", (131, 155))])
def test_the_lengths_at_which_the_batched_form_is_wrong(precision, lengths):
    model = transformer()
    fast = t2e.convert(model, samples=[torch.randint(1000, (2, n)) for n in (8, 256)], precision=precision)
    with torch.no_grad():
        for ids in (torch.randint(1000, (2, length)) for length in lengths):
            assert relative_error(model(ids), fast(ids)) < 1e-2
