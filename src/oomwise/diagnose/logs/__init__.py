"""Builds the view of a log that causes read."""
