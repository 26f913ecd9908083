"""Runs a job against the allocator model: for real on the CPU, or on shapes alone."""
