"""A whole, a partial and a failed conversion of small models, shared by the tests of the page."""

import warnings

import pytest
import torch
from torch import nn

import torch2engine as t2e

from ...helpers import BATCH, QUICK

OPTIONS = {**QUICK, "exporter": "torchscript", "cache": False}


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

    def forward(self, x):
        return self.layer(x).log_softmax(-1)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(8))

    def forward(self, x):
        return torch.special.bessel_j0(x @ self.weight)


class Net(nn.Module):
    """For each row, `body` takes 384 FLOPs, a `Gate` 128 and `head` 64."""

    def __init__(self, gate=nn.Identity):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 8))
        self.gate, self.head = gate(), Head()
        self.eval()

    def forward(self, x, scale=1.0):
        return {"scores": self.head(self.gate(self.body(x))), "doubled": x * scale}


def converted(model, *example, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", t2e.ConversionWarning)
        return t2e.convert(model, *example, **{**OPTIONS, **options})


@pytest.fixture(scope="session")
def whole():
    torch.manual_seed(0)
    return converted(Net(), (torch.randn(2, 16), 2.0), precision="fp16", **BATCH)


@pytest.fixture(scope="session")
def partial():
    torch.manual_seed(0)
    return converted(Net(Gate), torch.randn(2, 16), **BATCH)


@pytest.fixture(scope="session")
def failed():
    with pytest.raises(t2e.ExportError) as caught:
        converted(Net(Gate), torch.randn(2, 16), fallback="error")
    return caught.value
