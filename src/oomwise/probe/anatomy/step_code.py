"""Finds which names the user's source reads in the course of a training step. It goes by spelling, so it is a guess."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from oomwise.probe.anatomy.liveness import Place

# To hand a value to these is to put it away or bring it back, and not to compute with it.
_STORING_CALLS = ("save", "save_file", "load_state_dict", "dump")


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
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        called_names = {(_spelling(node) or "").lstrip(".") for node in called}
        passed_names = {(_spelling(node) or "").lstrip(".") for node in nodes if node not in called}
        running = {owner for places in stack for _, _, owner in places}
        # Others call these: hooks, `forward`, and a framework's callbacks.
        callbacks: list[ast.AST] = [node for node in nodes if isinstance(node, ast.Lambda)]
        for name, functions in self._functions.items():
            if name != "__init__" and (name not in called_names or name in passed_names or name == "forward"):
                callbacks += (
                    one for one in functions if one not in running or name in passed_names or name == "forward"
                )
        loops = [one for places in stack for one, _, _ in places if isinstance(one, (ast.For, ast.While))]
        stepping = [loop for loop in loops if ".step" in self._closure([loop])]
        self._names = self._closure(
            [*(stepping[-1:] or loops[:1]), *callbacks, *self._running(stack, stepping or loops)]
        )
        self.all_names = set(filter(None, map(_spelling, nodes)))

    def _running(self, stack: list[list[Place]], loops: list[ast.For | ast.While]) -> Iterator[ast.AST]:
        """Yields what the running lines pass on. The functions that they call count only where they are now."""
        for places in filter(None, stack):
            statement = places[-1][0]
            if not any(isinstance(part, ast.stmt) for part in ast.iter_child_nodes(statement)):
                for node in ast.walk(statement):
                    if (name := _spelling(node)) and name.lstrip(".") not in self._functions:
                        yield (
                            node if isinstance(node, ast.Name) else ast.Attribute(ast.Constant(0), name[1:], ast.Load())
                        )

    def _closure(self, nodes: list[ast.AST]) -> set[str]:
        names: set[str] = set()
        for node in nodes:
            for name in set(_names_read(node)) - names:
                names.add(name)
                nodes += self._functions.get(name.lstrip("."), ())
        return names

    def reads(self, name: str) -> bool:
        return name in self._names
