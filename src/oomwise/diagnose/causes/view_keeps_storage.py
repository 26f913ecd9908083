"""A small view, such as a slice, keeps the whole of a large tensor alive."""

from __future__ import annotations

from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_shape
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import wrap_stored
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Edit
from oomwise.diagnose.peak import PeakView, quote


def _from_peak(peak: PeakView) -> Finding | None:
    parts = sorted(
        (one for one in peak.parts if one.unviewed_bytes and one.is_users), key=lambda one: -one.unviewed_bytes
    )
    if not peak.matters(size_bytes := sum(part.unviewed_bytes for part in parts)):
        return None
    lead = parts[0]
    template = "{}.copy()" if lead.is_array else "{}.clone()"
    comment = "Copy the slice, so that the rest can be freed"
    shown = f"{format_size(lead.bytes - lead.unviewed_bytes)}, in slices such as {describe_shape(lead.shape)}"
    return CAUSE.finding(
        peak.where,
        f"{quote(lead.holder or '')} keeps small views of large tensors, and with them {format_size(size_bytes)} "
        "that it never shows.",
        [Edit(comment, template.format("value"), rewrite=wrap_stored(lead, template), changes_results=False)],
        bytes=size_bytes,
        holder=lead.holder,
        location=lead.location,
        evidence=[f"It shows {shown}. A slice shares the memory of all that it was cut from."],
    )


CAUSE = Cause(name="view-keeps-storage", precedence=86, supersedes=("leak", "eval-accumulation"), from_peak=_from_peak)
