import json

import pytest
import torch

from torch2engine._cli import self_test
from torch2engine._cli.main import main


def results(capsys):
    status = main(["doctor", "--full", "--json"])
    data = json.loads(capsys.readouterr().out)
    return status, {each["check"]: each["detail"] for each in data["checks"] if each["result"] != "passed"}


@pytest.mark.gpu
def test_every_check_passes_on_a_gpu(capsys):
    assert results(capsys) == (0, {})


@pytest.mark.slow
@pytest.mark.no_gpu
def test_without_a_gpu_the_checks_that_need_one_are_skipped(capsys):
    assert results(capsys) == (0, {"repeated calls": "needs a GPU", "CUDA graphs": "needs a GPU"})


def test_a_wrong_result_is_a_failed_row_and_the_checks_go_on(monkeypatch, capsys):
    def wrong():
        return self_test._compared(None, [(torch.ones(3), torch.zeros(3))])

    monkeypatch.setattr(self_test, "CHECKS", {"wrong": wrong, "NonZero": self_test.CHECKS["NonZero"]})
    assert main(["doctor", "--full"]) == 5
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in lines if line.startswith("|")]
    assert rows[2:] == [["wrong", "failed"], ["NonZero", "passed"]]
    assert lines[-1].startswith("These checks failed: wrong.")
