"""Lets a trial run reach its own servers and download files, and nothing else."""
