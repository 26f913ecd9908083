"""Finds which of the user's names can feed a backward pass. Scopes are not told apart, so in doubt a name can."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

_CUT_THE_GRAPH = ("item", "detach", "tolist", "numpy", "argmax", "data", "shape", "size", "float()", "int()", "len()")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _returns(function: _Function) -> Iterator[ast.expr]:
    nodes = (node for node in ast.walk(function) if isinstance(node, (ast.Return, ast.Yield, ast.YieldFrom)))
    return (node.value for node in nodes if node.value is not None)


class LossFlow:
    def __init__(self, trees: Iterable[ast.AST]) -> None:
        nodes = [node for tree in trees for node in ast.walk(tree)]
        self._functions: defaultdict[str, list[_Function]] = defaultdict(list)
        for node in nodes:
            if isinstance(node, _Function):
                self._functions[node.name].append(node)
        # For each name, the names that its value may be computed from. `f()` is a result of `f`, and `f()[1]` an item.
        self._sources: defaultdict[str, set[str]] = defaultdict(set)
        self._feeding: set[str] = set()
        # Without a call of its own, the source may hand its loss to a library under any name.
        self.calls_backward = False
        for node in nodes:
            self._note(node)
        callees = {node.func for node in nodes if isinstance(node, ast.Call)}
        called = {_callee(node) for node in nodes if isinstance(node, ast.Call)}
        passed = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes if node not in callees}
        # A framework may take what these return for the loss.
        self._feeding |= {f"{name}()" for name in self._functions if name not in called or name in passed | {"forward"}}
        pending = list(self._feeding)
        for name in pending:
            pending += (new := self._sources[name] - self._feeding)
            self._feeding |= new

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, value)
            case ast.For(target, value) | ast.comprehension(target, value) | ast.NamedExpr(target, value):
                self._assign(target, value)
            case ast.Lambda(body=value):
                self._feeding.update(self._names(value))
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                for value in _returns(node):
                    self._sources[f"{node.name}()"].update(self._names(value))
                    for index, item in enumerate(value.elts if isinstance(value, ast.Tuple) else ()):
                        self._sources[f"{node.name}()[{index}]"].update(self._names(item))
            case ast.Call():
                self._note_call(node)

    def _note_call(self, call: ast.Call) -> None:
        name = _callee(call)
        given = {one for value in (*call.args, *call.keywords) for one in self._names(value)}
        receiver = set(self._names(call.func.value)) if isinstance(call.func, ast.Attribute) else set()
        if "backward" in name or name == "grad":
            self._feeding |= given | receiver
            self.calls_backward |= name != "grad"
        # A method such as `append` may keep its arguments.
        for one in receiver - {"torch", "F", "self"}:
            self._sources[one] |= given
        for function in self._functions.get(name, ()):
            for argument in (node for node in ast.walk(function.args) if isinstance(node, ast.arg)):
                self._sources[argument.arg] |= given if argument.arg != "self" else set()

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        functions = self._functions.get(_callee(value), []) if isinstance(value, ast.Call) else []
        results = [one for function in functions for one in _returns(function)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Call) and results:
            lengths = {len(one.elts) if isinstance(one, ast.Tuple) else None for one in results}
            if lengths == {len(target.elts)} and not any(isinstance(one, ast.Starred) for one in target.elts):
                for index, item in enumerate(target.elts):
                    for name in self._names(item):
                        self._sources[name].add(f"{_callee(value)}()[{index}]")
                return
        for name in self._names(target):
            self._sources[name].update(self._names(value))

    def _names(self, node: ast.AST) -> Iterator[str]:
        """Yields the names whose graphs the expression's value may carry."""
        match node:
            case ast.Attribute(attr=name) if name in _CUT_THE_GRAPH:
                pass
            case ast.Call(ast.Name(name)) if f"{name}()" in _CUT_THE_GRAPH:
                pass
            case ast.Call(function) if _callee(node) in self._functions:
                yield f"{_callee(node)}()"
                # A library's method may have the same name as the user's.
                if isinstance(function, ast.Attribute) and getattr(function.value, "id", "") != "self":
                    yield from (name for child in ast.iter_child_nodes(node) for name in self._names(child))
            case ast.Attribute(ast.Name("self"), name) | ast.Name(name):
                yield name
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from self._names(child)
                if isinstance(node, ast.Attribute):
                    yield node.attr

    def can_feed(self, name: str) -> bool:
        return not self.calls_backward or name in self._feeding
