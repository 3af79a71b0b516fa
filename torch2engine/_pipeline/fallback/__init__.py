"""Leaving in PyTorch what TensorRT cannot take."""
