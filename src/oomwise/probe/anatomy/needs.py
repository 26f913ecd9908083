"""Says of each variable on the stack whether anything still needs it."""

import ast
import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import FrameType

from oomwise._base.code_origin import CodeOrigin, origin_of
from oomwise._base.sizes import KIB
from oomwise.evidence.part_kinds import DEAD, UNREAD
from oomwise.probe import ipython_shell
from oomwise.probe.anatomy.step_code import StepCode
from oomwise.probe.holders.nodes import Node, Scope
from oomwise.probe.statements import parse_file
from oomwise.probe.user_frames import format_location, module_file
from oomwise.source.liveness import Place, in_own_scope, is_dead, last_use, places_at
from oomwise.source.loss_flow import LossFlow

# A syntax tree takes about 40 times its source, and the host's memory may be nearly full.
_MOST_SOURCE_BYTES = 400 * KIB
# A captured graph, or native code, reads a tensor by its address, and no line of the source shows it.
_READ_BY_ADDRESS = ("CUDAGraph", ".CUDAGraph", ".data_ptr")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")


def _is_users(filename: str | None) -> bool:
    return filename is not None and origin_of(filename, True) is CodeOrigin.USER


def _within_budget(files: list[str]) -> Iterator[str]:
    bytes_left = _MOST_SOURCE_BYTES
    for name in files:
        with contextlib.suppress(OSError):  # a notebook's cell has no file
            bytes_left -= os.path.getsize(name)
        if bytes_left < 0:
            return
        yield name


class Needs:
    """`lines` has each frame with the line that it is at, outermost first."""

    def __init__(self, lines: list[tuple[FrameType, int]]) -> None:
        self._parse = functools.cache(parse_file)
        self._places: dict[tuple[str, str | None], list[list[Place]]] = {}
        stack: list[list[Place]] = []
        self._inside_loop: set[tuple[str, str]] = set()
        has_loop = False
        # The innermost running line that builds a list or a dict.
        self.comprehension_location: str | None = None
        for frame, line in lines:
            code = frame.f_code
            tree = self._parse(code.co_filename) if _is_users(code.co_filename) else None
            if has_loop:
                self._inside_loop.add((code.co_filename, code.co_name))
            if tree is None or code.co_name in _COMPREHENSIONS:
                continue
            stack.append(places := in_own_scope(places_at(tree, line)))
            if places and any(isinstance(node, (ast.ListComp, ast.DictComp)) for node in ast.walk(places[-1][0])):
                self.comprehension_location = format_location(code.co_filename, places[-1][0].lineno)
            has_loop |= any(isinstance(statement, (ast.For, ast.While)) for statement, _, _ in places)
            # Other modules and later cells can read a global, so only a script's own can be proved dead.
            is_script = frame.f_globals.get("__name__") == "__main__" and not ipython_shell.cell_name(code.co_filename)
            function = code.co_name if code.co_flags & inspect.CO_OPTIMIZED else None
            is_as_parsed = bool(places) and getattr(places[0][2], "name", None) == function
            if is_as_parsed and (function or (is_script and code.co_name == "<module>")):
                self._places.setdefault((code.co_filename, function), []).append(places)
        loaded = (name for module in list(sys.modules) if _is_users(name := module_file(module)))
        names = dict.fromkeys([*(frame.f_code.co_filename for frame, _ in lines), *loaded])
        files = [name for name in names if name and _is_users(name)]
        self._files = set(_within_budget(files))
        self._has_all_files = len(self._files) == len(files)
        self._trees: list[ast.AST] = [tree for name in files if name in self._files and (tree := self._parse(name))]
        self._step = StepCode(self._trees, stack)

    def is_inside_loop(self, scope: Scope) -> bool:
        """Whether it is a variable of a function that one of the user's loops has called."""
        return (scope.filename, scope.function) in self._inside_loop

    def _own_places(self, scope: Scope | None) -> list[list[Place]]:
        if scope is None or scope.attribute or scope.filename is None:
            return []
        return self._places.get((scope.filename, scope.function), [])

    def of_variable(self, root: Node) -> str | None:
        if not (places := self._own_places(root.scope)) or root.scope is None:
            return None
        if self.mentions(*_READ_BY_ADDRESS):
            return None
        if all(is_dead(one, root.scope.name) for one in places):
            return DEAD
        return None if self._step.reads(root.scope.name) else UNREAD

    def is_unread_attribute(self, node: Node) -> bool:
        scope = node.scope
        is_own_field = scope is not None and scope.attribute and node.path.endswith(f".{scope.name}")
        return bool(is_own_field and scope and scope.filename in self._files and not self._step.reads(f".{scope.name}"))

    def is_used_in_step(self, path: list[Node], heavy_keys: list[str]) -> bool:
        """Whether the training step computes with the last variable or attribute on the path."""
        named = [node for node in path if node.scope and node.path.endswith(node.scope.name)]
        if not named or (scope := named[-1].scope) is None or not _is_users(scope.filename):
            return False
        rest = path[-1].path.removeprefix(named[-1].path)
        keys = [rest.partition("]")[0] + "]"] if rest else heavy_keys
        return self._step.computes_with(f".{scope.name}" if scope.attribute else scope.name, keys)

    def free_after(self, root: Node) -> str | None:
        """Returns the first line of the statement after which the variable can be deleted."""
        places, scope = self._own_places(root.scope), root.scope
        if scope and scope.filename and len(places) == 1 and (statement := last_use(places[0], scope.name)):
            return format_location(scope.filename, statement.lineno)
        return None

    @functools.cached_property
    def _loss_flow(self) -> LossFlow:
        return LossFlow(self._trees)

    def can_feed_loss(self, path: list[Node]) -> bool:
        """False if it is a variable of the user's, and no line leads from it or from its fields to a backward pass."""
        scope = path[0].scope
        if (
            scope is None
            or scope.filename not in self._files
            or not self._has_all_files
            or any(node.kind == "model" for node in path)
        ):
            return True
        return any(self._loss_flow.can_feed(node.scope.name) for node in path if node.scope)

    def mentions(self, *names: str) -> bool:
        """Whether the user's source reads any of these, given as `name` or `.name`."""
        return not self._step.all_names.isdisjoint(names)

    def mixed_precision(self) -> str | None:
        """Returns the 16-bit dtype that the source asks autocast for, if it names one."""
        for node in (node for tree in self._trees for node in ast.walk(tree)):
            if isinstance(node, ast.Call) and "autocast" in ast.unparse(node.func):
                text = ast.unparse(node)
                if "enabled=False" not in text:
                    return "bfloat16" if "bfloat16" in text else "float16"
        return None
