"""Speaks a text into a WAV file with Kokoro-82M, converted from its ONNX file.

    python examples/kokoro.py "Text to speak." speech.wav [--speed 1.2] [--voice af_heart] [--transcribe]

One engine takes every sentence of up to --longest phonemes, in any voice, at any speed from 0.5 up.
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from tts import transcribe

import torch2engine as t2e

REPOSITORY, RATE = "onnx-community/Kokoro-82M-v1.0-ONNX", 24000
SLOWEST = 0.5
FRAMES_PER_PHONEME, FRAMES_OF_SILENCE = 8, 100  # At the slowest speed, with room to spare. A frame is 25 ms.


def feeds(ids, voice, speed):
    """A voice has one style for each length of sentence."""
    style, speed = voice[len(ids) - 1], np.array([speed], np.float32)
    return {"input_ids": np.array([[0, *ids, 0]]), "style": style, "speed": speed}


def with_steady_phase(path):
    """The model, with 1e-5 added to its spectrum, as it takes the phase of values that are zero but for rounding.

    Otherwise each runtime's rounding would choose between +pi and -pi, and the voice would be duller on an engine.
    """
    model = onnx.load(path)
    place, stft = next((place, node) for place, node in enumerate(model.graph.node) if node.op_type == "STFT")
    model.graph.node.insert(place + 1, onnx.helper.make_node("Add", ["spectrum", "offset"], stft.output))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e-5), "offset"))
    stft.output[0] = "spectrum"
    return model


def sounds_the_same(expected, actual):
    """Compares the loudness in 32 bands over time, as any rounding in Kokoro shifts the phase of its waveform."""

    def bands(sound):
        spectrum = torch.stft(sound, 1024, window=torch.hann_window(1024), return_complex=True)
        return spectrum[0, :512].abs().unflatten(0, (32, 16)).norm(dim=1)

    return expected.shape == actual.shape and (bands(actual) - bands(expected)).norm() < 0.1 * bands(expected).norm()


def convert(path, ids, voice, longest, **options):
    return t2e.convert(
        with_steady_phase(path),
        samples=[feeds(ids, voice, 1.0), feeds(ids[:1], voice, SLOWEST)],
        profiles={"sequence_length": (3, len(ids) + 2, longest + 2)},
        max_items=FRAMES_PER_PHONEME * longest + FRAMES_OF_SILENCE,
        precision="fp32",  # With TF32, a phoneme's length could round to another number of frames.
        verify=sounds_the_same,
        **options,
    )


def phoneme_ids(text):
    from piper.phonemize_espeak import EspeakPhonemizer

    table = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())["model"]["vocab"]
    rows = ([table[each] for each in row if each in table] for row in EspeakPhonemizer().phonemize("en-us", text))
    return [row for row in rows if row]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text")
    parser.add_argument("output")
    parser.add_argument("--speed", type=float, default=1.0, help=f"at least {SLOWEST}")
    parser.add_argument("--voice", default="af_heart", help="a name in the model's repository, or a .bin file")
    parser.add_argument("--longest", type=int, default=510, help="the most phonemes in a sentence, up to 510")
    parser.add_argument("--transcribe", action="store_true", help="print what Whisper hears")
    arguments = parser.parse_args()
    if not SLOWEST <= arguments.speed < np.inf:
        parser.error(f"--speed must be a number from {SLOWEST} up")
    if not (sentences := phoneme_ids(arguments.text)):
        parser.error("the text has nothing to speak")
    name = arguments.voice
    voice = np.fromfile(name if name.endswith(".bin") else hf_hub_download(REPOSITORY, f"voices/{name}.bin"), "<f4")
    voice = voice.reshape(-1, 1, 256)
    if (needed := max(map(len, sentences))) > (longest := min(arguments.longest, len(voice))):
        parser.error(f"a sentence has {needed} phonemes, but the limit is {longest}; see --longest")

    fast = convert(hf_hub_download(REPOSITORY, "onnx/model.onnx"), sentences[0], voice, longest)
    print(fast.report)
    audio = np.concatenate([fast(feeds(ids, voice, arguments.speed))[0].cpu().numpy() for ids in sentences])
    with wave.open(arguments.output, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((audio.clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"Wrote {len(audio) / RATE:.1f} s of speech, made on {fast.backend}")
    if arguments.transcribe:
        print("Whisper hears:", transcribe(audio, RATE))


if __name__ == "__main__":
    main()
