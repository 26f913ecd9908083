"""A step that survives running out of memory. docs/guard.md gives the method and its limits."""
