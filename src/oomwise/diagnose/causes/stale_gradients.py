"""The last step's gradients are still there when something else needs the room."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Edit
from oomwise.diagnose.peak import size_of
from oomwise.evidence.part_kinds import UNREAD
from oomwise.source.rewrites import graphs

if TYPE_CHECKING:
    from oomwise.diagnose.recording.process_view import ProcessView


def _at_limit(view: ProcessView, device: str) -> Finding | None:
    peak = view.peak_view(device)
    if peak is None or not peak.ran_out:
        return None
    parts = [part for part in peak.parts if part.role == "gradients" and part.need == UNREAD]
    if not peak.matters(size_bytes := size_of(parts)):
        return None
    comment = "Free them right after optimizer.step(), and not later or with set_to_none=False"
    rewrite = partial(graphs.free_gradients, peak.anatomy.outermost_location)
    return CAUSE.finding(
        peak.where,
        f"The gradients of step {peak.anatomy.step:,} still took {format_size(size_bytes)} {peak.moment}.",
        [Edit(comment, "optimizer.zero_grad()", rewrite=rewrite, changes_results=False)],
        bytes=size_bytes,
        holder=parts[0].holder,
        location=peak.anatomy.location,
        confidence="likely",
        evidence=["The optimizer had used them, and nothing had set them to None.", *peak.describe()],
    )


CAUSE = Cause(name="stale-gradients", precedence=138, supersedes=("fragmentation",), at_limit=_at_limit)
