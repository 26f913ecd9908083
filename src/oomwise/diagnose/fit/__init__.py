"""Builds the view of a rehearsal that causes read."""
