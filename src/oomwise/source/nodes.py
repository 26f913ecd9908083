"""Small questions about syntax trees."""

import ast
from collections.abc import Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
_BLOCK_PARTS = (ast.stmt, ast.ExceptHandler, ast.match_case)


def last_name(node: ast.AST) -> str:
    """Returns `teacher` for `teacher`, `self.teacher` and `self.teacher[0]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def is_compound(statement: ast.stmt) -> bool:
    return any(isinstance(child, _BLOCK_PARTS) for child in ast.iter_child_nodes(statement))


def own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yields what a statement evaluates itself, without its blocks."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, _BLOCK_PARTS):
            yield from ast.walk(child)


def own_calls(statement: ast.stmt) -> list[ast.Call]:
    return [node for node in own_nodes(statement) if isinstance(node, ast.Call)]


def calls_to(tree: ast.AST, *names: str) -> list[ast.Call]:
    """Returns the calls of functions or methods with those names, in the order of the source."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and last_name(node.func) in names)
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset))


def receiver_of(call: ast.Call) -> ast.expr | None:
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def arguments_of(call: ast.Call) -> list[ast.expr | ast.keyword]:
    """Returns them in the order of the source."""
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    return sorted(arguments, key=lambda one: (one.lineno, one.col_offset))


def keyword_of(call: ast.Call, name: str) -> ast.keyword | None:
    return next((one for one in call.keywords if one.arg == name), None)


def reads_of(tree: ast.AST, name: str) -> list[ast.expr]:
    """Returns each read of a variable or an attribute with that name."""
    named = (node for node in ast.walk(tree) if isinstance(node, (ast.Name, ast.Attribute)))
    return [node for node in named if isinstance(node.ctx, ast.Load) and last_name(node) == name]


def assignments_to(tree: ast.AST, name: str) -> list[ast.Assign]:
    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign))
    return [
        one
        for one in assignments
        if not isinstance(one.targets[0], ast.Subscript) and last_name(one.targets[0]) == name
    ]


def is_same(one: ast.AST | None, other: ast.AST | None) -> bool:
    return one is not None and other is not None and ast.unparse(one) == ast.unparse(other)
