"""Models that train in PyTorch and evaluate on an engine."""
