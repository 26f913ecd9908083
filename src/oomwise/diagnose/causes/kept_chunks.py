"""A loop works in chunks to save memory, and autograd keeps the intermediate results of every chunk."""

from __future__ import annotations

from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_shape
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import recompute
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.peak import PeakView, size_of

_FEWEST_CHUNKS = 3
# What a loop makes outside any module cannot be told from what the lines before it made, unless it is most of all.
_SMALLEST_SHARE = 0.4


def _from_peak(peak: PeakView) -> Finding | None:
    if (loop := peak.anatomy.chunk_loop) is None:
        return None
    needed = (one for one in peak.parts if one.role == "activations" and not one.purpose and one.need is None)
    parts = [one for one in needed if one.location == loop.location or one.module in (None, peak.anatomy.module)]
    size_bytes = size_of(parts)
    if not parts or parts[0].count < _FEWEST_CHUNKS or size_bytes < _SMALLEST_SHARE * peak.total_bytes:
        return None
    function = loop.function if loop.function != "forward" else None
    maker = f"what `{function}()` makes of" if function else "what is made of"
    comment = "Compute each chunk again in the backward pass"
    return CAUSE.finding(
        peak.where,
        f"A loop works in chunks, but autograd keeps {maker} every chunk: {format_size(size_bytes)}.",
        [recompute(peak.parts, comment, loop.location, function or parts[0].module)],
        bytes=size_bytes,
        location=loop.location,
        confidence="likely",
        evidence=[
            f"It has saved {parts[0].count} tensors of up to {describe_shape(parts[0].shape)} in {parts[0].dtype}."
        ],
    )


CAUSE = Cause(name="kept-chunks", precedence=94, from_peak=_from_peak)
