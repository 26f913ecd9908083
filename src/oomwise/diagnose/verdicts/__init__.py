"""Runs the causes over each kind of evidence, and puts the root cause first."""
