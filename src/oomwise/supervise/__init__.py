"""The supervisor, which runs outside the job: it launches it, samples its processes, and records how it ended."""
