"""Reads the user's source for the line that fills a variable, and for signs that something also empties it."""

import ast
import contextlib
import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from oomwise._base.code_origin import is_user_file
from oomwise.evidence.records import SourceSite
from oomwise.probe.holders.nodes import Scope
from oomwise.probe.statements import parse_file, without_literals
from oomwise.probe.user_frames import format_location, module_file

_ADDING_METHODS = {"add", "append", "appendleft", "extend", "insert", "put", "setdefault", "update"}
_READS_ALL_ATTRIBUTES = r"\bvars\(|__dict__|asdict\(|\.(?:save|dumps?)\(\s*[\w.]+\s*[,)]"
_REMOVING_METHODS = {"clear", "discard", "pop", "popitem", "popleft", "remove"}


@dataclass(frozen=True)
class _Use:
    """One use of a variable. `action` is `accumulates`, `assigns`, `trims` or `reads`."""

    action: str
    functions: tuple[str, ...]
    line: int
    statement: str = ""


def _name_of(target: ast.AST) -> str | None:
    """Returns `history` for `history["loss"][0]`, and `.cache` for `self.cache`."""
    while True:
        if isinstance(target, ast.Subscript):
            target = target.value
        elif isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):
            target = target.func.value
        else:
            break
    if isinstance(target, ast.Attribute):
        return f".{target.attr}"
    return target.id if isinstance(target, ast.Name) else None


class _UseFinder(ast.NodeVisitor):
    def __init__(self, wanted: str) -> None:
        self.uses: list[_Use] = []
        self._wanted = wanted
        self._functions: tuple[str, ...] = ()
        self._written: set[ast.AST] = set()

    def _add(self, action: str, target: ast.AST, statement: ast.stmt | ast.expr) -> None:
        if _name_of(target) == self._wanted:
            text = without_literals(statement) if action in ("accumulates", "assigns") else ""
            if action in ("accumulates", "assigns", "trims"):
                self._written.update(ast.walk(target))
            self.uses.append(_Use(action, self._functions, statement.lineno, text))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self._functions += (node.name,)
        self.generic_visit(node)
        self._functions = self._functions[:-1]

    def visit_Name(self, node: ast.Name | ast.Attribute) -> None:
        if isinstance(node.ctx, ast.Load) and node not in self._written:
            self._add("reads", node, node)
        self.generic_visit(node)

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> None:
        if isinstance(node.func, ast.Attribute):
            if node.func.attr in _ADDING_METHODS:
                self._add("accumulates", node.func.value, node)
            elif node.func.attr in _REMOVING_METHODS:
                self._add("trims", node.func.value, node)
        self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._add("accumulates", node.target, node)
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        for written in node.targets:
            for target in written.elts if isinstance(written, ast.Tuple) else [written]:
                if _name_of(target) == self._wanted:
                    self._add(self._action_of(target, node.value), target, node)
        self.generic_visit(node)

    def _action_of(self, target: ast.expr, value: ast.expr) -> str:
        if isinstance(target, ast.Subscript):
            wraps_around = any(isinstance(part, ast.Mod) for part in ast.walk(target.slice))
            if wraps_around or isinstance(target.slice, ast.Slice):
                return "trims"
            return "assigns" if isinstance(value, ast.List) and not value.elts else "accumulates"
        reads = [part for part in ast.walk(value) if _name_of(part) == self._wanted]
        if reads and isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Slice):
            return "trims"
        return "accumulates" if reads else "assigns"

    def visit_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self._add("trims", target, node)

    def visit_If(self, node: ast.If | ast.While) -> None:
        """Counts a test of the length as a bound if it decides whether to add: `if len(buffer) < size:`."""
        first_inside = len(self.uses)
        self.generic_visit(node)
        guards_adding = any(use.action == "accumulates" for use in self.uses[first_inside:])
        for test in ast.walk(node.test):
            if isinstance(test, ast.Compare) and isinstance(call := test.left, ast.Call) and call.args:
                leaves_when_full = isinstance(test.ops[0], (ast.Gt, ast.GtE)) and isinstance(node.body[0], ast.Return)
                if _name_of(call.func) == "len" and (guards_adding or leaves_when_full):
                    self._add("trims", call.args[0], test)

    visit_While = visit_If


@functools.lru_cache(maxsize=512)
def _uses(filename: str, name: str) -> list[_Use]:
    finder = _UseFinder(name)
    if tree := parse_file(filename, name):
        finder.visit(tree)
    return finder.uses


@functools.lru_cache(maxsize=4096)
def _mentions(filename: str, pattern: str) -> bool:
    with contextlib.suppress(OSError):
        return re.search(pattern, Path(filename).read_text(errors="replace")) is not None
    return False


def _may_be_read_elsewhere(scope: Scope, own_file: str) -> bool:
    """Any of the user's files can read a global or an attribute, and can save an object with all its attributes."""
    if scope.function is not None and not scope.attribute:
        return False
    files = {name for module in list(sys.modules) if (name := module_file(module)) and is_user_file(name)}
    if scope.attribute and any(_mentions(name, _READS_ALL_ATTRIBUTES) for name in {own_file, *files}):
        return True
    name = re.escape(scope.name)
    pattern = rf"\.{name}\b" if scope.attribute else rf"\.{name}\b|import\s[\w\s,(]*\b{name}\b|import \*"
    return any(_mentions(one, pattern) for one in files if os.path.abspath(one) != os.path.abspath(own_file))


def find_site(scope: Scope, user_files: Iterable[str]) -> SourceSite | None:
    """Finds the line that fills a name: in its own file, and for attributes and notebooks also in `user_files`."""
    name = f".{scope.name}" if scope.attribute else scope.name
    by_action: defaultdict[str, list[tuple[str, _Use]]] = defaultdict(list)
    other_files = user_files if scope.attribute or scope.in_notebook else ()
    for filename in dict.fromkeys(filter(None, [scope.filename, *other_files])):
        for use in _uses(filename, name):
            if scope.function is None or scope.function in use.functions:
                by_action[use.action].append((filename, use))
    candidates = by_action["accumulates"] or by_action["assigns"][::-1]
    if not candidates:
        return None
    filename, use = candidates[0]
    return SourceSite(
        format_location(filename, use.line),
        use.statement,
        accumulates=use.action == "accumulates",
        trimmed=bool(by_action["trims"]),
        read=bool(by_action["reads"]) or _may_be_read_elsewhere(scope, filename),
    )
