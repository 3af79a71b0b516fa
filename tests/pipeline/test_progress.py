"""What shows during a conversion, and what Ctrl-C leaves behind."""

import _thread
import io
import re
import sys
import tempfile
import threading
import time

import psutil
import pytest
import torch

import torch2engine as t2e
from torch2engine._core.progress import Display

from ..helpers import module, small_cnn


class Terminal(io.StringIO):
    def isatty(self):
        return True


class JupyterCell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [Terminal, JupyterCell])
def test_the_stage_the_attempt_and_the_time_show(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", screen := stream())
    threads = set(threading.enumerate())
    t2e.convert(small_cnn(), torch.randn(2, 3, 8, 8), precision="fp16")
    lines = screen.getvalue().split("\r")
    for stage in ("Exporting", "Simplifying", "Rewriting", "Choosing precision", "Building engine", "Verifying"):
        assert any(re.match(rf"torch2engine \[\d\d:\d\d\] {stage}, attempt 1", line) for line in lines)
    assert "".join(lines[-2:]).strip() == ""
    assert not any("_tick" in thread.name for thread in set(threading.enumerate()) - threads)


@pytest.mark.parametrize(
    "stage", ["Running", "Exporting", "Simplifying", "Rewriting", "Choosing", "Building", "Verifying"]
)
def test_ctrl_c_at_any_stage_leaves_nothing_behind(monkeypatch, tmp_path, stage):
    """It comes a moment after the stage has begun, or at once where the stage may be over by then."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    show, sent = Display.show, []

    def interrupt(self, **parts):
        if parts.get("stage", "").startswith(stage) and not sent:
            sent.append(True)
            is_slow = stage in ("Exporting", "Simplifying", "Building")
            threading.Timer(0.15, _thread.interrupt_main).start() if is_slow else _thread.interrupt_main()
        return show(self, **parts)

    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        time.sleep(0.3 * torch.jit.is_tracing())
        return self.body(x)

    monkeypatch.setattr(Display, "show", interrupt)
    model, x = module(forward, body=small_cnn()).train(), torch.randn(2, 3, 8, 8)
    weights, random = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    children = set(psutil.Process().children(recursive=True))
    with pytest.raises(KeyboardInterrupt) as caught:
        t2e.convert(model, x, precision="fp16")
    assert caught.traceback  # It is still held, as in a notebook.
    assert all(each.training for each in model.modules()) and not hasattr(model, "calls")
    assert all(torch.equal(each, weights[name]) for name, each in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state()) and torch.is_grad_enabled()
    assert set(psutil.Process().children(recursive=True)) <= children
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")] == []
