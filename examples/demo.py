"""Converts a ResNet with a dynamic batch, saves the engine, loads it, runs it, and writes the report as a page.

It needs no GPU and no download.
"""

import tempfile
from pathlib import Path

import torch
import torchvision

import torch2engine as t2e

model = torchvision.models.resnet18().eval()
fast = t2e.convert(model, torch.randn(1, 3, 224, 224), dynamic_axes={"x": {0: "batch"}}, profiles={"batch": (1, 4, 8)})
print(fast.report)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "resnet18.t2e")
    fast.save(path)
    print(f"\nSaved {path.stat().st_size / 1e6:.0f} MB")
    loaded = t2e.load(path)

images = torch.randn(3, 3, 224, 224)
with torch.no_grad():
    expected, logits = model(images), loaded(images).cpu()
error = (logits - expected).norm() / expected.norm()
print(f"Loaded it, and ran a batch of 3 on {loaded.backend}: relative error {error:.1e} against PyTorch")

page = Path("report.html").resolve()
fast.report.save(page)
print(f"Open the report in a browser: {page}")
