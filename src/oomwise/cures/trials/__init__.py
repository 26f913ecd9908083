"""Runs each trial of a search in a process of its own, so that what it leaks ends with it."""
