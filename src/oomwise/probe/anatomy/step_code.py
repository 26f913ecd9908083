"""Finds which names the user's source reads in the course of a training step. It goes by spelling, so it is a guess."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from oomwise.source.liveness import Place

# To hand a value to these is to put it away or bring it back, and not to compute with it.
_STORING_CALLS = ("save", "save_file", "load_state_dict", "dump")
_LOOPS = (ast.For, ast.While)


def _spelling(node: ast.AST) -> str | None:
    """Returns `name` for a variable that is read, and `.name` for an attribute."""
    if isinstance(node, ast.AugAssign):
        node = node.target
    elif not isinstance(getattr(node, "ctx", None), ast.Load):
        return None
    return node.id if isinstance(node, ast.Name) else f".{node.attr}" if isinstance(node, ast.Attribute) else None


def _names_read(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Call(ast.Attribute(attr=method) as function) if method in _STORING_CALLS:
            yield from _names_read(function)
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            yield f".{name}"
        case ast.Subscript(value, ast.Constant(str(key))) | ast.Call(
            ast.Attribute(value, "get"), [ast.Constant(str(key)), *_]
        ) if _spelling(value):
            yield f"{_spelling(value)}[{key!r}]"
            yield from _names_read(value.value) if isinstance(value, ast.Attribute) else ()
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            pass
        case _:
            if spelling := _spelling(node):
                yield spelling
            for child in ast.iter_child_nodes(node):
                yield from _names_read(child)


class StepCode:
    """`stack` has the statements around each running line of the user's, outermost frame first."""

    def __init__(self, trees: Iterable[ast.AST], stack: list[list[Place]]) -> None:
        nodes = [node for tree in trees for node in ast.walk(tree)]
        self._functions: defaultdict[str, list[ast.AST]] = defaultdict(list)
        for node in nodes:
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                self._functions[node.name].append(node)
        self.all_names = set(filter(None, map(_spelling, nodes)))
        loops: list[ast.stmt] = [one for places in stack for one, _, _ in places if isinstance(one, _LOOPS)]
        stepping: list[ast.AST] = [loop for loop in loops if ".step" in self._closure([loop])]
        if not loops:  # the job is before its training loop, or after it
            loops = [one for one in nodes if isinstance(one, _LOOPS) and ".step" in self._closure([one])]
            stepping = [ast.Module(loops, [])]
        running = {owner for places in stack for _, _, owner in places}
        self._in_step = self._closure([*(stepping[-1:] or loops[:1]), *self._callbacks(nodes, running)])
        # A running line reads what it passes on, but the functions that it calls count only where they are now.
        statements = (places[-1][0] for places in stack if places and not hasattr(places[-1][0], "body"))
        self._names = set(filter(None, (_spelling(node) for one in statements for node in ast.walk(one))))
        self._names |= {name.partition("[")[0] for name in self._in_step}

    def _callbacks(self, nodes: list[ast.AST], running: set[ast.AST]) -> Iterator[ast.AST]:
        """Yields the functions that others may call in a step: hooks, `forward`, and a framework's callbacks."""
        callees = {node.func for node in nodes if isinstance(node, ast.Call)}
        called = {(_spelling(node) or "").lstrip(".") for node in callees}
        passed = {"forward", *((_spelling(node) or "").lstrip(".") for node in nodes if node not in callees)}
        yield from (node for node in nodes if isinstance(node, ast.Lambda))
        for name, functions in self._functions.items():
            if name in passed:
                yield from functions
            elif name not in called and name != "__init__":
                yield from (function for function in functions if function not in running)

    def _closure(self, nodes: list[ast.AST]) -> set[str]:
        names: set[str] = set()
        for node in nodes:
            for name in set(_names_read(node)) - names:
                names.add(name)
                nodes += self._functions.get(name.lstrip("."), ())
        return names

    def reads(self, name: str) -> bool:
        return name in self._names

    def computes_with(self, name: str, keys: Iterable[str]) -> bool:
        """Whether the step itself uses the whole of a dict, or one of these entries, each given as `['key']`."""
        return name in self._in_step or any(name + key in self._in_step for key in keys)
