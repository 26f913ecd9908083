"""The shape-only run behind `oomwise fit`."""
