"""Says what the user's code is in the middle of."""

import ast
from types import FrameType

from oomwise._base.code_origin import is_user_file
from oomwise.evidence.records import Anatomy, ChunkLoop
from oomwise.probe.statements import parse_file, without_literals
from oomwise.probe.user_frames import format_location
from oomwise.source.liveness import in_own_scope, places_at
from oomwise.source.nodes import calls_to, is_compound, own_nodes

_SPLITTERS = ("split", "chunk", "tensor_split")
_STEP_CALLS = ("backward", "step")


def _goes_through_chunks(loop: ast.AST) -> bool:
    if not isinstance(loop, (ast.For, ast.comprehension)) or calls_to(loop, *_STEP_CALLS):
        return False
    return bool(calls_to(loop.iter, *_SPLITTERS)) or any(len(one.args) == 3 for one in calls_to(loop.iter, "range"))


def describe_running_code(record: Anatomy, lines: list[tuple[FrameType, int]]) -> None:
    """`lines` has each frame with the line that it is at, outermost first."""
    own = [index for index, (frame, _) in enumerate(lines) if is_user_file(frame.f_code.co_filename)]
    for position, index in enumerate(own):
        code, line = lines[index][0].f_code, lines[index][1]
        record.outermost_location = record.outermost_location or format_location(code.co_filename, line)
        tree = parse_file(code.co_filename)
        if not (statements := [place[0] for place in in_own_scope(places_at(tree, line))] if tree else []):
            continue
        if any(map(_goes_through_chunks, [*statements, *own_nodes(statements[-1])])):
            called = (lines[inner][0].f_code.co_name for inner in own[position + 1 :])
            function = next((name for name in called if name.isidentifier()), None)
            record.chunk_loop = ChunkLoop(format_location(code.co_filename, line), function)
        is_in_module = any(frame.f_code.co_name == "_call_impl" for frame, _ in lines[index:])
        if index == own[-1] and not is_in_module and not is_compound(statements[-1]):
            record.statement = without_literals(statements[-1]) or None
