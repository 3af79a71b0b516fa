"""Speaks a text into a WAV file with a converted voice.

    python examples/tts.py "Text to speak." speech.wav [--model piper|vits] [--transcribe]

`piper` converts the voice's ONNX file, and `vits` a PyTorch model with the same weights. Each sentence may have up to
--longest phoneme ids, at about two ids a letter.
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from piper_in_pytorch import load_vits

import torch2engine as t2e

VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
SHORTEST = 7  # Below this, VITS's attention takes another branch.
FRAMES_PER_ID = 8  # Speech takes about two.


def phoneme_ids(text, config):
    """For each sentence: a start mark, the phonemes with a blank after each, and an end mark."""
    from piper.phonemize_espeak import EspeakPhonemizer  # --tiny runs without it.

    table = config["phoneme_id_map"]
    sentences = EspeakPhonemizer().phonemize(config["espeak"]["voice"], text)
    marked = (["^", *(phoneme for phoneme in sentence if phoneme in table)] for sentence in sentences if sentence)
    rows = ([number for phoneme in sentence for number in table[phoneme] + table["_"]] for sentence in marked)
    return [row + table["_"] * (SHORTEST - 1 - len(row)) + table["$"] for row in rows]


def piper(path, example, options):
    def feeds(ids, noise):
        scales = np.array([0.667 * noise, 1.0, 0.8 * noise], np.float32)
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}

    # With its noise turned off, the voice can be verified sample by sample.
    fast = t2e.convert(path, feeds(example, noise=0), **options)
    return fast, lambda ids: fast(feeds(ids, noise=1))


def tiny_vits():
    sizes = {"hidden_size": 16, "ffn_dim": 32, "flow_size": 16, "upsample_initial_channel": 32}
    layers = ("num_hidden_layers", "prior_encoder_num_flows", "prior_encoder_num_wavenet_layers")
    upsampling = {"upsample_rates": [8], "upsample_kernel_sizes": [16], "resblock_kernel_sizes": [3]}
    torch.manual_seed(0)
    config = transformers.VitsConfig(
        vocab_size=256, duration_predictor_num_flows=2, **sizes, **dict.fromkeys(layers, 1), **upsampling
    )
    return transformers.VitsModel(config).eval()


def vits(path, example, options):
    model = tiny_vits() if path is None else load_vits(path)
    model.noise_scale = model.noise_scale_duration = 0.0
    fast = t2e.convert(model, torch.tensor([example]), dynamic_axes={"input_ids": {1: "phonemes"}}, **options)
    return fast, lambda ids: fast(torch.tensor([ids])).waveform


def transcribe(audio, rate):
    resampled = np.fft.irfft(np.fft.rfft(audio), len(audio) * 16000 // rate) * 16000 / rate
    listener = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    return listener(resampled.astype(np.float32), return_timestamps=True)["text"].strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text")
    parser.add_argument("output")
    parser.add_argument("--model", choices=["piper", "vits"], default="piper")
    parser.add_argument("--longest", type=int, default=600, help="the most phoneme ids in a sentence")
    parser.add_argument("--transcribe", action="store_true", help="print what Whisper hears")
    parser.add_argument("--tiny", action="store_true", help="a small VITS with random weights; downloads nothing")
    arguments = parser.parse_args()
    if arguments.tiny:
        convert, path, rate = vits, None, 16000
        sentences = [list(part.ljust(SHORTEST).encode()) for part in arguments.text.split(".") if part.strip()]
    else:
        config = json.loads(Path(hf_hub_download(VOICE[0], VOICE[1] + ".json")).read_text(encoding="utf-8"))
        convert, path = {"piper": piper, "vits": vits}[arguments.model], hf_hub_download(*VOICE)
        sentences, rate = phoneme_ids(arguments.text, config), config["audio"]["sample_rate"]
    if not sentences:
        parser.error("the text has nothing to speak")
    if (needed := max(map(len, sentences))) > arguments.longest:
        parser.error(f"a sentence has {needed} phoneme ids, but the limit is {arguments.longest}; see --longest")

    options = {
        "profiles": {"phonemes": (SHORTEST, len(sentences[0]), arguments.longest)},
        "max_items": FRAMES_PER_ID * arguments.longest,
        "fallback": "error",
    }
    fast, speak = convert(path, sentences[0], options)
    print(fast.report)
    audio = np.concatenate([speak(ids).cpu().numpy().ravel() for ids in sentences])
    with wave.open(arguments.output, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((audio.clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"Wrote {len(audio) / rate:.1f} s of speech, made on {fast.backend}")
    if arguments.transcribe:
        print("Whisper hears:", transcribe(audio, rate))


if __name__ == "__main__":
    main()
