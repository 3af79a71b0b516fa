"""Saved files, the cache and temporary storage."""
