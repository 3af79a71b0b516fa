"""Reduced precision on pretrained weights, against float32. It downloads the models, and needs no GPU.

    python -m benchmarks.precision [bert] [t5] [resnet50]

Inputs that are compared are never among those that the ranges came from.
"""

import argparse
import sys
import warnings

import skimage.data
import torch
import transformers
from sklearn.datasets import load_sample_image

import torch2engine as t2e

CALIBRATION = [
    "The ferry leaves at six, weather permitting.",
    "translate English to German: Nobody had watered the tomatoes since the neighbours went away in July.",
    "summarize: Prices rose by 3.4% in May, less than forecast, and the central bank left its rate unchanged.",
]
HELD_OUT = [
    "Why is the sky red at dusk?",
    "translate English to French: She repaired the old radio with parts from a toy.",
]
PHOTOS = ("chelsea", "coffee", "astronaut", "rocket")


def text_model(model, name, extra):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def call(texts):
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask, **extra(tokens.input_ids)}

    fast = t2e.convert(model, call(CALIBRATION), samples=[call(CALIBRATION[:2])], precision="fp16", fallback="error")
    expected, actual = model(**call(HELD_OUT))[0], fast(**call(HELD_OUT))[0].cpu()
    error = ((actual - expected).norm() / expected.norm()).item()
    return fast, f"relative L2 error {error:.1e}", error < 1e-2


def bert():
    name = "google-bert/bert-base-uncased"
    return text_model(transformers.BertModel.from_pretrained(name), name, lambda ids: {})


def t5():
    name = "google-t5/t5-small"
    model = transformers.T5ForConditionalGeneration.from_pretrained(name)
    return text_model(model, name, lambda ids: {"decoder_input_ids": model._shift_right(ids), "use_cache": False})


def resnet50():
    name = "microsoft/resnet-50"
    model = transformers.ResNetForImageClassification.from_pretrained(name)
    process = transformers.AutoImageProcessor.from_pretrained(name)
    seen = [load_sample_image("china.jpg"), load_sample_image("flower.jpg"), skimage.data.stereo_motorcycle()[0]]
    samples = [process([photo, photo[:, ::-1].copy()], return_tensors="pt").pixel_values for photo in seen]
    fast = t2e.convert(model, samples=samples, precision="int8", fallback="error")
    photos = process([getattr(skimage.data, photo)() for photo in PHOTOS], return_tensors="pt").pixel_values
    expected, actual = model(photos).logits, torch.cat([fast(pair).logits.cpu() for pair in photos.split(2)])
    same = (expected.argmax(1) == actual.argmax(1)).sum().item()
    error = ((actual - expected).norm() / expected.norm()).item()
    return fast, f"the same class on {same} of {len(photos)} photographs, error {error:.1e}", same == len(photos)


def main():
    checks = {check.__name__: check for check in (bert, t5, resnet50)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(checks)}")
    names = parser.parse_args().models or list(checks)
    if not set(names) <= set(checks):
        parser.error(f"the models are {' '.join(checks)}")
    warnings.filterwarnings("ignore", "No GPU was found")
    torch.set_grad_enabled(False)
    failures = 0
    for name in names:
        fast, outcome, passed = checks[name]()
        print(f"{name}: {outcome}\n{fast.report}\n", flush=True)
        failures += not passed
    return failures


if __name__ == "__main__":
    sys.exit(main())
