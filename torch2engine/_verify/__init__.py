"""Proving a conversion against the original model."""
