"""Builds the view of a CUDA snapshot that causes read."""
