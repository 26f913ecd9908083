"""Runs inside the job, and records its steps, its memory and what holds that memory."""
