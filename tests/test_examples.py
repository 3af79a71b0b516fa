import re
import wave

import numpy as np
import pytest
from PIL import Image

from .helpers import ROOT, python


def run(name, *args, **options):
    done = python(ROOT / "examples" / name, *args, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_demo(tmp_path):
    output = run("demo.py", cwd=tmp_path)
    assert float(re.search(r"relative error (\S+) against", output)[1]) < 5e-3
    assert output.rstrip().endswith(str(tmp_path / "report.html"))
    assert "<h1>ResNet</h1>" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_training():
    output = run("training.py", "--epochs", 3)
    accuracies = [float(value) for value in re.findall(r"accuracy (\S+)", output)]
    assert len(accuracies) == 3 and accuracies[-1] > 0.8
    assert "after a refit" in output


@pytest.mark.slow
def test_decoder_loop():
    output = run("decoder_loop.py", "--longest", 12)
    assert "Loops in the graph: 1" in output
    results = re.findall(r"(\d+) frames \(PyTorch: (\d+)\), relative error (\S+)", output)
    assert [(ours == theirs, float(error) < 5e-3) for ours, theirs, error in results] == [(True, True)] * 2


@pytest.mark.slow
def test_tacotron():
    output = run("tacotron.py", "--tiny", "--longest", 12, "--steps", 10)
    assert re.search(r"decoder.infer: .* 2 calls, 1 engine", output) and "missed calls none" in output
    theirs, ours = map(float, re.findall(r"10 frames.*differ by (\S+)", output))
    assert theirs / 3 < ours < 3 * theirs


@pytest.mark.slow
@pytest.mark.parametrize("model", ["detr", "fasterrcnn-mobilenet", "fasterrcnn-resnet50"])
@pytest.mark.parametrize(("width", "height"), [(130, 83), (650, 417)])
def test_detection(tmp_path, model, width, height):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)).save(tmp_path / "in.png")
    options = ["--model", model, "--tiny", "--sides", 64, width + 30, "--threshold", 0]
    output = run("detection.py", tmp_path / "in.png", tmp_path / "out.png", *options)
    found, matched, wanted = map(int, re.search(r"(\d+) boxes; (\d+) of PyTorch's (\d+)", output).groups())
    assert found == matched == wanted > 0
    assert Image.open(tmp_path / "out.png").size == (width, height)


@pytest.mark.slow
def test_speech_at_a_small_size(tmp_path):
    output = run("tts.py", "One sentence. And a second.", tmp_path / "out.wav", "--tiny", "--longest", 16)
    assert float(re.search(r"output.waveform: (\S+)", output)[1]) < 5e-3
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert file.getnframes() >= 25 * 8


@pytest.mark.slow
@pytest.mark.parametrize("model", ["piper", "vits"])
def test_speech_is_intelligible(tmp_path, model):
    text = "The quick brown fox jumps over the lazy dog."
    output = run("tts.py", text, tmp_path / "out.wav", "--model", model, "--longest", 150, "--transcribe")
    assert "brown fox jumps over the lazy dog" in output.partition("Whisper hears:")[2].lower()
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert 1 < file.getnframes() / file.getframerate() < 6


@pytest.mark.slow
def test_transcription(tmp_path):
    run("tts.py", "The quick brown fox jumps over the lazy dog.", tmp_path / "fox.wav", "--longest", 150)
    output = run("transcribe.py", tmp_path / "fox.wav", "--model", "openai/whisper-tiny", "--precision", "fp32")
    theirs, ours = re.findall(r" s\): (.*)", output)
    assert ours == theirs and "lazy dog" in ours and "missed calls none" in output
