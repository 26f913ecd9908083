"""A loop works in chunks to save memory, and autograd keeps the intermediate results of every chunk."""

from __future__ import annotations

from oomwise._base.devices import HOST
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
    # What `sum(f(chunk) for chunk in chunks)` has so far is in no variable, so no search reaches its graphs.
    is_training = peak.anatomy.phase == "forward" and peak.device != HOST and peak.is_fully_searched
    has_unheld_chunks = is_training and peak.unheld_bytes >= _FEWEST_CHUNKS * peak.requested_bytes > 0
    parts = parts if parts and parts[0].count >= _FEWEST_CHUNKS else []
    size_bytes = size_of(parts) + peak.unheld_bytes * has_unheld_chunks
    if size_bytes < _SMALLEST_SHARE * peak.total_bytes:
        return None
    function = loop.function if loop.function != "forward" else None
    maker = f"what `{function}()` makes of" if function else "what is made of"
    comment = "Compute each chunk again in the backward pass"
    return CAUSE.finding(
        peak.where,
        f"A loop works in chunks, but autograd keeps {maker} every chunk: {format_size(size_bytes)}.",
        [recompute(peak.parts, comment, loop.location, function or next((one.module for one in parts), None))],
        bytes=size_bytes,
        location=loop.location,
        confidence="likely",
        evidence=[
            f"It has saved {one.count} tensors of up to {describe_shape(one.shape)} in {one.dtype}."
            for one in parts[:1]
        ],
    )


CAUSE = Cause(name="kept-chunks", precedence=94, from_peak=_from_peak)
