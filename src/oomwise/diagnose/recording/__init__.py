"""Builds the view of a recording that causes read."""
