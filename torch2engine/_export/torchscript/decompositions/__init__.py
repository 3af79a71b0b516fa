"""Decompositions that only the TorchScript exporter needs."""
