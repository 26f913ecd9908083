"""Moves idle memory to the host when an operator cannot allocate, and runs that one operator again."""
