"""Builds the view of a recording that causes read, and joins their findings across ranks."""
