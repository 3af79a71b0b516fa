"""Trains a small network on scikit-learn's handwritten digits, and validates it on an engine after each epoch.

The decorator is all that this adds to ordinary training code. The engine is built once, and then refitted.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import torch2engine as t2e


@t2e.convert
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(256, 10))

    def forward(self, images):
        return self.head(self.features(images))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    torch.manual_seed(0)
    device, digits = "cuda" if torch.cuda.is_available() else "cpu", load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
    training, validation = random_split(TensorDataset(images, torch.tensor(digits.target, device=device)), [0.8, 0.2])
    model = Classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(1, epochs + 1):
        model.train()
        for batch, labels in DataLoader(training, 64, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = sum(
                (model(batch).argmax(1) == labels).sum().item() for batch, labels in DataLoader(validation, 128)
            )
        print(f"epoch {epoch}: accuracy {right / len(validation):.3f}")
    print(t2e.engine_of(model).report)


if __name__ == "__main__":
    main()
