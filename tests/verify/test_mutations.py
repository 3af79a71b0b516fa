"""A quick part of `python -m benchmarks.mutations`."""

import pytest

from benchmarks import mutations
from torch2engine._verify.verifier import Verifier


@pytest.mark.parametrize(
    ("name", "precision"),
    [("control_convnet", "fp16"), ("bert", "float32"), ("nms_boxes", "float32"), ("speecht5_hifigan", "fp16")],
)
def test_planted_faults_are_refused(name, precision):
    results = list(mutations.mutate(name, precision, each=1))
    assert [str(result) for result in results if result.outcome == mutations.PASSED] == []
    assert sum(result.outcome == mutations.REFUSED for result in results) >= 4


def test_a_verifier_that_compares_nothing_is_found_out(monkeypatch):
    real = Verifier.compare
    monkeypatch.setattr(
        Verifier, "compare", lambda self, _, case, *rest: real(self, lambda _: case.expected, case, *rest)
    )
    outcomes = [result.outcome for result in mutations.mutate("control_convnet", "float32", each=1)]
    assert mutations.REFUSED not in outcomes
    assert outcomes.count(mutations.PASSED) >= 4
