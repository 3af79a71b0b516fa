"""An export leaves the rest of the process alone."""

import logging
import sys
import threading
import time
import warnings

import pytest
import sympy
import torch
import torchvision
from torch import nn

import torch2engine as t2e
from torch2engine._export import job
from torch2engine._runtime.pytorch.tracking.attributes import attribute_reads

from ..helpers import linear, module, python

EXPORTERS = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])


def is_exporting():
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


@EXPORTERS
def test_other_threads_are_heard_and_the_exporter_is_not(exporter, capfd, caplog):
    def speak():
        print("out")
        print("err", file=sys.stderr)
        logging.getLogger("elsewhere").warning("logged")
        warnings.warn("warned", stacklevel=1)

    def forward(self, x):
        if is_exporting():
            thread = threading.Thread(target=speak)
            thread.start()
            thread.join()
            logging.getLogger("torch.onnx").error("the exporter's own")
        return x + 1 if x.sum() > 0 else x

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        t2e.export_onnx(module(forward), torch.ones(2), exporter=exporter, verify=False)
    assert tuple(capfd.readouterr()) == ("out\n", "err\n")
    assert (caplog.messages, [str(each.message) for each in shown]) == (["logged"], ["warned"])


@EXPORTERS
def test_a_failing_export_prints_nothing(exporter, capfd):
    def forward(self, x):
        if is_exporting():
            raise RuntimeError("a data-dependent mistake")
        return x + 1

    with pytest.raises(t2e.ExportError, match="mistake"):
        t2e.export_onnx(module(forward), torch.ones(2), exporter=exporter)
    assert tuple(capfd.readouterr()) == ("", "")


@EXPORTERS
def test_ctrl_c_leaves_the_model_and_every_patch_as_they_were(exporter):
    def forward(self, x):
        self.calls = len(x)
        if is_exporting():
            raise KeyboardInterrupt
        return self.layer(x)

    def state():
        scopes = (vars(model), vars(model.layer), vars(torch.Tensor), vars(torchvision.ops.boxes), globals())
        hooks = list(logging.getLogger("torch.onnx").filters), list(warnings.filters), min, nn.Module.__call__
        return [{name: id(value) for name, value in scope.items()} for scope in scopes], hooks, model.layer.weight

    model = module(forward, layer=nn.Linear(2, 2))
    t2e.export_onnx(linear(), torch.ones(1, 4), exporter=exporter)  # Its imports add warnings filters.
    before = state()
    with pytest.raises(KeyboardInterrupt):
        t2e.export_onnx(model, torch.ones(1, 2), exporter=exporter)
    after = state()
    assert after[:2] == before[:2] and after[2] is before[2]
    assert not is_exporting() and not torch.overrides._get_current_function_mode_stack()


def test_an_export_that_is_stuck_in_sympy_is_given_up():
    def forward(self, x):
        while is_exporting():
            sympy.expand((sympy.Dummy() + sympy.Dummy()) ** 30)
        return x + 1

    with pytest.raises(t2e.ExportError, match="did not finish within 3 s"):
        t2e.export_onnx(linear(), torch.ones(1, 4), exporter="dynamo")  # The imports must not take the time.
        t2e.export_onnx(module(forward), torch.zeros(2), exporter="dynamo", timeout=3)


def test_attribute_reads_are_recorded_for_one_model_only():
    model, other = linear(), nn.Sequential(nn.Linear(4, 6), nn.ReLU())
    with attribute_reads(model) as reads:
        assert "__getattribute__" not in {*vars(nn.Module), *vars(nn.ReLU)}
        assert (model.layer.in_features, other[0].in_features) == (4, 4)
    assert ("layer", "in_features") in reads
    assert {owner for owner, _ in reads} == {"", "layer"}
    assert "__getattribute__" not in vars(nn.Linear)


def test_the_library_works_without_its_torchscript_package():
    script = """
import sys
sys.modules["torch2engine._export.torchscript"] = None
import torch, torch2engine as t2e
model, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
fast = t2e.convert(model, x, fallback="error")
assert torch.allclose(fast(x).cpu(), model(x), atol=5e-3)
print(fast.report.exporter)
try:
    t2e.convert(model, x, exporter="torchscript", fallback="error")
except t2e.ExportError as error:
    print(error)
"""
    result = python("-c", script)
    assert result.stdout.startswith("dynamo\nThe TorchScript exporter is not available"), result.stderr


def test_a_time_limit_that_ends_at_once_leaves_no_thread_to_interrupt_later_code():
    before = set(threading.enumerate())
    for _ in range(3):
        with pytest.raises(job._OutOfTime):
            job._within(1e-6, lambda: [time.sleep(0.01) for _ in range(3000)])
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
