"""`oomwise fix`: tries the edits that a verdict offers, and proves those that work."""
