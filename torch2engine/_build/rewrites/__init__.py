"""Exact rewrites of what TensorRT rejects or runs slowly. Imports no torch."""
