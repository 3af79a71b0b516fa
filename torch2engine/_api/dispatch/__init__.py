"""Sending each call of a live model to an engine or to PyTorch."""
