"""Exact rewrites into forms that TensorRT runs faster. docs/operators.md lists them."""
