"""Noticing that a model no longer computes what its engine does."""
