"""The edits that causes offer. Each takes its project last, so that `functools.partial` makes a `Rewrite` of it."""
