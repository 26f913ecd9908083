"""One statement makes an intermediate result that is far larger than anything that it keeps."""

from __future__ import annotations

import ast
import math
import re
from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise._base.syntax import parse_quietly
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice, Edit, Fix
from oomwise.diagnose.peak import PeakView, size_of
from oomwise.source.project import Place
from oomwise.source.rewrites import calls

if TYPE_CHECKING:
    from oomwise.diagnose.recording.process_view import ProcessView

# With less of the need, the step as a whole is what is too large.
_SMALLEST_SHARE = 0.35
# The allocator rounds a request up by 2 MiB at most.
_SAME_SIZE_SHARE = 0.05
_PHASES = ("forward", "evaluation", "other")
# The logits under a loss have a cause of their own.
_LOSS = re.compile(r"(?i)cross_?entropy|softmax|logsumexp|nll_loss")
_IN_PIECES = Advice("Compute it a few rows at a time, or in place", changes_results=False)
_SCATTER = Advice(
    "one_hot makes int64, at 8 bytes a value. Write the ones into a tensor of the dtype that you need",
    "torch.zeros(*labels.shape, classes, device=labels.device).scatter_(-1, labels.unsqueeze(-1), 1)",
    changes_results=False,
)


def _intermediate_bytes(peak: PeakView) -> int:
    """Returns what is in use and that nothing holds. On the host, only what is new in this phase counts."""
    if not peak.is_fully_searched:
        return 0
    if peak.device != HOST:
        return peak.unheld_bytes
    in_use_bytes = peak.anatomy.memory[HOST].allocated
    if peak.start_bytes is None or in_use_bytes is None:
        return 0
    return in_use_bytes - peak.start_bytes - size_of(part for part in peak.parts if part.role != "parameters")


def _at_limit(view: ProcessView, device: str) -> Finding | None:
    peak, death = view.peak_view(device), view.died_on(device)
    if peak is None or death is None or peak.anatomy.is_cut_short or peak.anatomy.phase not in _PHASES:
        return None
    statement, location = peak.anatomy.statement or "", peak.anatomy.location
    tree = parse_quietly(statement)
    if not (statement and tree) or _LOSS.search(statement) or peak.anatomy.step != death.steps_done:
        return None
    held_bytes, request_bytes = _intermediate_bytes(peak), peak.requested_bytes
    is_copy = any(math.isclose(one.bytes, request_bytes, rel_tol=_SAME_SIZE_SHARE) for one in peak.parts)
    is_sliced_copy = is_copy and calls.find_slice_of_copy(tree) is not None
    size_bytes = request_bytes if is_sliced_copy else held_bytes
    operations = sum(isinstance(node, (ast.Call, ast.BinOp)) for node in ast.walk(tree))
    if size_bytes < _SMALLEST_SHARE * (peak.total_bytes + request_bytes) or not (is_sliced_copy or operations > 1):
        return None
    fix: Fix = [_SCATTER if "one_hot(" in statement else _IN_PIECES]
    evidence = f"No variable holds that memory: it is between two operations of `{statement}`."
    if is_sliced_copy:
        rewrite = partial(calls.slice_before_copying, Place(location, statement))
        fix = [
            Edit("Take the slice first, and then copy it", "x[:, -1].clone()", rewrite=rewrite, changes_results=False)
        ]
        evidence = f"`{statement}` copies a whole tensor, and keeps a slice of the copy."
    return CAUSE.finding(
        peak.where,
        f"One statement needs {format_size(size_bytes)} for an intermediate result.",
        fix,
        bytes=size_bytes,
        location=location,
        step=death.steps_done + 1 if peak.anatomy.phase == "forward" else None,
        confidence="likely",
        evidence=[evidence],
    )


CAUSE = Cause(name="large-temporary", precedence=125, supersedes=("fragmentation",), at_limit=_at_limit)
