"""Finds a recording's redacted code in the user's files, so that a fix can quote it as the user wrote it."""

import ast
import contextlib
import functools
import importlib.util
import re
from pathlib import Path

from oomwise._base.syntax import REDACTED, parse_quietly
from oomwise.diagnose.fixes import RecordedCode, SourceCode

# A notebook's cell, `python -c` or standard input.
_WITHOUT_A_FILE = re.compile(r"In ?\[\d*\]|<.*>")


class SourceFiles:
    """Locations are relative to the job's working folder, which is usually above the recording or is this one."""

    def __init__(self, recording_folder: Path) -> None:
        self._folders = [*recording_folder.absolute().parents, recording_folder, Path()]
        self._read = functools.cache(_read)

    def find(self, code: RecordedCode) -> SourceCode | None:
        """Returns None unless that line still has the recorded code, and no other that is redacted to the same."""
        name, _, line = code.location.rpartition(":")
        recorded = parse_quietly(code.redacted)
        if recorded is None or len(recorded.body) != 1 or not line.isdecimal():
            return None
        if _WITHOUT_A_FILE.fullmatch(name):
            return None if any(map(_is_redacted, ast.walk(recorded))) else SourceCode(code.redacted)
        wanted = recorded.body[0].value if isinstance(recorded.body[0], ast.Expr) else recorded.body[0]
        for lines, statements in filter(None, (self._read(folder / name) for folder in self._folders)):
            on_line = (one for one in statements if one.lineno <= int(line) <= (one.end_lineno or 0))
            nodes = (node for statement in on_line for node in ast.walk(statement))
            if found := [node for node in nodes if isinstance(node, (ast.stmt, ast.expr)) and _matches(wanted, node)]:
                return _split_around(found[0], lines) if len(set(map(ast.unparse, found))) == 1 else None
        return None


def _read(path: Path) -> tuple[list[bytes], list[ast.stmt]] | None:
    """Returns a file's lines and its simple statements."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if path.is_file() and (tree := parse_quietly(text := importlib.util.decode_source(path.read_bytes()))):
            statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and "body" not in node._fields]
            return text.encode().split(b"\n"), statements
    return None


def _split_around(node: ast.stmt | ast.expr, lines: list[bytes]) -> SourceCode:
    """Cuts a node's text out of its lines. They are bytes, since `ast` counts columns in UTF-8."""
    own = lines[node.lineno - 1 : node.end_lineno]
    joined = b"\n".join(own)
    start, end = node.col_offset, len(joined) - len(own[-1]) + (node.end_col_offset or 0)
    before, text, after = joined[:start].decode(), joined[start:end].decode(), joined[end:].decode()
    return SourceCode(text, before.lstrip(), after.rstrip(), indent=len(before) - len(before.lstrip()))


def _is_redacted(node: object) -> bool:
    return isinstance(node, ast.Constant) and node.value == REDACTED


def _matches(recorded: object, found: object) -> bool:
    if _is_redacted(recorded):
        return isinstance(found, ast.Constant) and isinstance(found.value, (str, bytes))
    if isinstance(recorded, ast.AST):
        parts = ((part, getattr(found, name, None)) for name, part in ast.iter_fields(recorded) if name != "ctx")
        return type(recorded) is type(found) and all(_matches(*pair) for pair in parts)
    if isinstance(recorded, list) and isinstance(found, list):
        return len(recorded) == len(found) and all(map(_matches, recorded, found))
    return recorded == found
