import threading

import psutil
import pytest
import torch
from torch import nn

import torch2engine as t2e

from ..helpers import assert_same


@pytest.mark.slow
def test_a_model_over_2_gb_converts_saves_and_loads_within_four_times_its_weights(tmp_path):
    def resident():
        total = 0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            try:
                total += process.memory_info().rss
            except psutil.NoSuchProcess:
                continue
        return total

    def watch():
        while not done.wait(0.05):
            marks.append(resident())

    t2e.convert(nn.Linear(2, 2), torch.ones(1, 2))
    marks, done = [resident()], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.LayerNorm(4096)) for _ in range(34))).eval()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    x = torch.randn(1, 2, 4096)
    fast = t2e.convert(model, x, fallback="error")
    fast.save(tmp_path / "m.t2e")
    done.set()
    peak = (max(marks) - marks[0]) / weights
    print(f"{weights / 1e9:.2f} GB of weights; the peak, with the model and the builder, is {peak:.2f} times that")
    assert weights > 2**31 and peak < 4
    with torch.no_grad():
        assert_same(model(x), t2e.load(tmp_path / "m.t2e")(x))
