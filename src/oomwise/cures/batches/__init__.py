"""Batches that all cost about the same."""
