"""Finds the calls in the user's source that run a model, by the names that its models were seen to have."""

import ast
from collections.abc import Iterator, Mapping

from oomwise._base.syntax import parse_quietly
from oomwise.source.nodes import FUNCTIONS, last_name

# The methods of libraries' models that run them.
_RUNNING = {"forward", "generate", "predict", "sample", "encode", "decode", "encode_image", "encode_text"}
_MODES = ("train", "eval")

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _calls(node: ast.AST, words: set[str]) -> Iterator[ast.Call]:
    """Leaves out `forward`, whose branches are settings, and a function that nothing names."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, FUNCTIONS) and ("forward" in child.name or child.name not in words)):
            yield from [child] if isinstance(child, ast.Call) else ()
            yield from _calls(child, words)


def _receiver(call: ast.Call) -> str:
    return last_name(call.func.value) if isinstance(call.func, ast.Attribute) else ""


def _runs_itself(method: _Function, children: set[str]) -> bool:
    calls = (one for one in ast.walk(method) if isinstance(one, ast.Call))
    own = {*children, "forward"}
    return any(
        last_name(one.func) == "self" or (_receiver(one) == "self" and last_name(one.func) in own) for one in calls
    )


def _parameters_given_a_model(call: ast.Call, function: _Function, names: set[str]) -> set[str]:
    parameters = [one.arg for one in function.args.args if one.arg != "self"]
    pairs = [*zip(parameters, call.args, strict=False), *((one.arg, one.value) for one in call.keywords)]
    return {name for name, value in pairs if name and not isinstance(value, ast.Call) and last_name(value) in names}


def unreached_calls(
    sources: Mapping[str, str], lines_run: Mapping[str, set[int]], names: set[str], children: set[str]
) -> list[tuple[str, int]]:
    """`children` are the names of the models' direct parts."""
    trees = {file: tree for file, text in sources.items() if names and (tree := parse_quietly(text))}
    nodes = (node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, (ast.Name, ast.Attribute)))
    words = {
        last_name(node)
        for node in nodes
        if not (isinstance(node, ast.Attribute) and node.attr in _MODES and last_name(node.value) in names)
    }
    functions = [node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, FUNCTIONS)]
    by_name = {one.name: one for one in functions}
    calls = [(file, call) for file, tree in trees.items() for call in _calls(tree, words)]
    methods = _RUNNING | {one.name for one in functions if _runs_itself(one, children)}
    for _, call in calls:
        if function := by_name.get(last_name(call.func)):
            names = names | _parameters_given_a_model(call, function, names)
    names = names - {"self"}
    return [
        (file, call.lineno)
        for file, call in calls
        if (last_name(call.func) in names or (_receiver(call) in names and last_name(call.func) in methods))
        and lines_run.get(file, set()).isdisjoint(range(call.lineno, (call.end_lineno or call.lineno) + 1))
    ]
