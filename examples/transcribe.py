"""Transcribes a recording with Whisper on engines, and prints the text and the speed beside PyTorch's.

    python examples/transcribe.py speech.wav

It takes any format that libsndfile reads, such as WAV, FLAC, Ogg and MP3, at any sample rate and of any length.
"""

import argparse
import time

import soundfile
import torch
import torchaudio
import transformers

import torch2engine as t2e

RATE = 16000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio")
    parser.add_argument("--model", default="openai/whisper-small", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--language", default="en")
    parser.add_argument("--precision", default="fp16", choices=["fp32", "fp16", "bf16"])
    arguments = parser.parse_args()
    try:
        samples, rate = soundfile.read(arguments.audio, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        parser.error(str(error))
    if not len(samples):
        parser.error(f"{arguments.audio} holds no sound")
    sound = torchaudio.functional.resample(torch.from_numpy(samples).mean(1), rate, RATE)

    transformers.logging.set_verbosity_error()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = transformers.WhisperProcessor.from_pretrained(arguments.model)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model).to(device)
    is_long = len(sound) > 30 * RATE  # Whisper hears 30 s at a time, and goes on from its own timestamps.
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    features = processor(sound.numpy(), sampling_rate=RATE, return_tensors="pt", **padding).input_features.to(device)
    language = {"language": arguments.language} if getattr(model.generation_config, "is_multilingual", False) else {}

    def transcribe():
        tokens = model.generate(features, return_timestamps=is_long, **language)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()

    def measure(label):
        transcribe()
        start = time.perf_counter()
        text = transcribe()
        print(f"{label} ({time.perf_counter() - start:.3f} s): {text}")

    measure("PyTorch")
    limit = model.config.max_target_positions
    engines = t2e.accelerate(model, transcribe, precision=arguments.precision, max_tokens=limit)
    measure("engines")
    print(engines.report)


if __name__ == "__main__":
    main()
