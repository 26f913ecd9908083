"""Parses the user's Python source."""

import ast
import re
import warnings
from typing import Any

# What a recording has in place of a string literal, which could be a sample or a secret.
REDACTED = "..."

_FILE_NAME = "<oomwise>"
_IGNORE_OUR_WARNINGS = ("ignore", None, Warning, re.compile(_FILE_NAME), 0)


def parse_quietly(text: str) -> ast.Module | None:
    """Returns the syntax tree, or None for bad syntax, and prints no warning about invalid escapes."""
    # `catch_warnings` would make the job show again every warning that it has shown once.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_OUR_WARNINGS)
    try:
        return ast.parse(text, _FILE_NAME)
    except (SyntaxError, ValueError):
        return None
    finally:
        filters.remove(_IGNORE_OUR_WARNINGS)
