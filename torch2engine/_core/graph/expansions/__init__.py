"""Operators from outside the ONNX standard, written with standard ones."""
