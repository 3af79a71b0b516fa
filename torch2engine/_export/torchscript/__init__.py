"""The TorchScript exporter, which traces. PyTorch has deprecated it, and the library works without this package."""
