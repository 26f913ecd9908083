"""Every layer has its own copy of a large square buffer, such as a causal mask for the longest context."""

from __future__ import annotations

from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_shape
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice
from oomwise.diagnose.peak import PeakView, module_name


def _from_peak(peak: PeakView) -> Finding | None:
    buffers = (one for one in peak.parts if one.role == "buffers" and one.count > 1 and len(one.shape) > 1)
    # Quantised weights are buffers of integers, and differ from layer to layer.
    lead = next((one for one in buffers if one.shape[-1] == one.shape[-2] and "int" not in one.dtype), None)
    if lead is None or not peak.matters(size_bytes := lead.bytes - lead.bytes // lead.count):
        return None
    return CAUSE.finding(
        peak.where,
        f"{lead.count} layers each have their own `{module_name(lead.holder or '')}` of {describe_shape(lead.shape)}: "
        f"{format_size(lead.bytes)}.",
        [
            Advice(
                "Build it in the forward pass at the batch's length, or share one among the layers",
                changes_results=False,
            )
        ],
        bytes=size_bytes,
        holder=lead.holder,
        location=lead.location,
        confidence="likely",
        evidence=["Such a buffer is usually the same in every layer. `torch.equal` on two of them would tell."],
    )


CAUSE = Cause(name="repeated-buffer", precedence=93, from_peak=_from_peak)
