"""Checkpoints that are saved and loaded without a second copy in memory."""
