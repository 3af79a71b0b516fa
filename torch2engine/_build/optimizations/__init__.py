"""Exact rewrites into forms that TensorRT runs faster. docs/performance.md has what each one gains."""
