from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import torch2engine as t2e
from torch2engine._runtime.pytorch.randomness import PrivateRandomness, fresh_generators

from ..helpers import DEVICE, QUICK, net


def during_a_conversion(work, compute):
    """Another thread does `work` once for each run of the model, so that the two are sure to overlap."""
    results = []
    with ThreadPoolExecutor(1) as other:
        other.submit(int).result()

        def forward(self, x):
            other.submit(lambda: results.append(work())).result()
            return compute(x)

        t2e.convert(net(forward), torch.ones(64, 64, device=DEVICE), **QUICK)
    return results


def test_what_another_thread_prints_is_not_lost(capsys):
    printed = during_a_conversion(lambda: print("heartbeat"), torch.relu)
    assert capsys.readouterr().out.count("heartbeat") == len(printed) > 0


@pytest.mark.parametrize("compute", [torch.relu, pytest.param(torch.randn_like, marks=pytest.mark.no_gpu)])
def test_another_thread_draws_just_the_numbers_that_it_would_have(compute):
    def draw():
        return torch.randint(2**62, ()).item()

    drawn = [*during_a_conversion(draw, compute), draw()]
    torch.manual_seed(0)
    assert drawn == [draw() for _ in drawn]


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_random_model_leaves_the_generators_as_they_were(exporter):
    model, x = (
        net(lambda self, x: F.dropout(x, training=True) + torch.rand(x.shape, device=x.device)),
        torch.ones(64, 64),
    )

    def states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    before = states()
    t2e.convert(model, x.to(DEVICE), exporter=exporter, fallback="error", **QUICK)
    assert all(map(torch.equal, before, states()))


def test_fused_dropout_draws_anew_inside_two_private_generators():
    """It takes no generator, and is what dropout runs on a GPU."""
    with fresh_generators(), PrivateRandomness(), PrivateRandomness():
        first, second = (torch.native_dropout(torch.ones(64), 0.5, True)[1] for _ in range(2))
    assert not torch.equal(first, second)
