"""The recipe of examples/kokoro.py, on a small ONNX file with Kokoro's inputs and stages, and on the real one."""

import os
import runpy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import interpolate

import torch2engine as t2e

from ...helpers import QUICK, ROOT, python, run_onnx

FRAME = 120


class SmallKokoro(nn.Module):
    """Durations from an LSTM and the speed, frames from those, a sine source, its spectrum, and the way back."""

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(20, 8), nn.LSTM(8, 4, bidirectional=True, batch_first=True)
        self.durations, self.pitch, self.style = nn.Linear(8, 6), nn.Conv1d(8, 1, 3, padding=1), nn.Linear(256, 8)
        self.source, self.post = nn.Conv1d(11, 8, 1), nn.Conv1d(8, 22, 3, padding=1)
        self.inverse, self.window = nn.ConvTranspose1d(22, 1, 20, 5, bias=False), torch.hann_window(20)

    def forward(self, input_ids, style, speed):
        text = self.lstm(self.embedding(input_ids) + self.style(style))[0]
        durations = (self.durations(4 * text).sigmoid().sum(-1) / speed).round().clamp(min=1).long()[0]
        ends = durations.cumsum(0)[:, None]
        frames = torch.arange(ends[-1, 0])
        aligned = text.transpose(1, 2) @ ((frames >= ends - durations[:, None]) & (frames < ends)).float()
        phase = (self.pitch(aligned).sigmoid() * 0.1).cumsum(2) * FRAME
        source = interpolate(phase, scale_factor=FRAME, mode="linear").sin()[0] - 2
        spectrum = torch.stft(source, 20, 5, window=self.window, return_complex=False)[:, :, 1:]
        real, imaginary = spectrum[:, :1].unbind(3)  # At 0 Hz, where the phase is that of a negative number.
        angle = (imaginary / real).atan() + torch.where(imaginary > 0, torch.pi, -torch.pi)
        hidden = interpolate(aligned, scale_factor=FRAME // 5) + self.source(spectrum.square().sum(3).sqrt() + angle)
        hidden = hidden - hidden.mean(2, keepdim=True)
        size, angle = self.post(hidden / (hidden.square().mean(2, keepdim=True) + 1e-5).sqrt()).chunk(2, 1)
        return self.inverse(torch.cat([size.exp() * angle.cos(), size.exp() * angle.sin()], 1))[:, 0, 10:-10]


@pytest.mark.filterwarnings("ignore")
def test_one_engine_speaks_at_any_length_and_speed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    recipe, path = runpy.run_path(str(ROOT / "examples/kokoro.py")), tmp_path / "voice.onnx"
    torch.manual_seed(0)
    voice, ids = torch.randn(30, 1, 256).numpy(), torch.randint(1, 20, (30,)).tolist()
    example = recipe["feeds"](ids[:8], voice, 1.0)
    axes = {"input_ids": {1: "sequence_length"}, "waveform": {1: "num_samples"}}
    names = {"input_names": list(example), "output_names": ["waveform"], "dynamic_axes": axes}
    torch.onnx.export(SmallKokoro().eval(), tuple(map(torch.from_numpy, example.values())), path, dynamo=False, **names)

    fast = recipe["convert"](path, ids[:8], voice, 30, **QUICK)
    steady, sizes = recipe["with_steady_phase"](path), []
    for length, speed in ((5, 0.7), (30, 0.5), (30, 1.9)):
        feeds = recipe["feeds"](ids[:length], voice, speed)
        expected, actual = torch.from_numpy(run_onnx(steady, feeds)[0]), fast(feeds).cpu()
        assert expected.shape == actual.shape and (expected - actual).norm() < 0.01 * expected.norm()
        assert not recipe["sounds_the_same"](expected, (actual + actual.roll(1, 1)) / 2)  # Duller.
        sizes.append(actual.shape[1])
    assert sizes[1] > 2 * sizes[2]
    with pytest.raises(t2e.InputError, match="sequence_length=33"):
        fast({**example, "input_ids": np.ones((1, 33), np.int64)})


@pytest.mark.slow
def test_the_pretrained_model_is_intelligible(tmp_path):
    """KOKORO_VOICE may name a voice's file, to use instead of a download."""
    options = ["--speed", 1.2, "--longest", 32, "--voice", os.environ.get("KOKORO_VOICE", "af_heart"), "--transcribe"]
    done = python(ROOT / "examples/kokoro.py", "Good morning. The quick brown fox jumps.", tmp_path / "k.wav", *options)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "quick brown fox" in done.stdout.partition("Whisper hears:")[2].lower()
