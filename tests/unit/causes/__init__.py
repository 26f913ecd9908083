"""A package, so that a cause's tests can share their file name with tests elsewhere."""
