"""A model that builds no graph still keeps the output of every layer, to return them."""

from __future__ import annotations

import re

from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_shape
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice
from oomwise.diagnose.peak import PeakView, quote
from oomwise.diagnose.recording.holder_paths import function_of

# A U-Net keeps a few outputs for its skip connections.
_FEWEST_LAYERS = 8
# Hugging Face's models return them under these names.
_RETURNED = re.compile(r"hidden_states|attentions")


def _from_peak(peak: PeakView) -> Finding | None:
    parts = [one for one in peak.parts if one.role == "tensors" and one.count >= _FEWEST_LAYERS and one.step is None]
    parts = [one for one in parts if function_of(one.holder or "") == "forward" or _RETURNED.search(one.holder or "")]
    if not parts or parts[0].need or not peak.matters(parts[0].bytes):
        return None
    lead = parts[0]
    comment = "Return only the layers that are read. Leave off a model's output_hidden_states and output_attentions,\n"
    return CAUSE.finding(
        peak.where,
        f"{quote(lead.holder or '')} keeps the outputs of {lead.count} layers: {format_size(lead.bytes)}.",
        [Advice(f"{comment}and take the few that you need with forward hooks", changes_results=False)],
        bytes=lead.bytes,
        holder=lead.holder,
        location=lead.location or peak.anatomy.location,
        confidence="likely",
        evidence=[f"Each is up to {describe_shape(lead.shape)}. No backward pass needs them, so only a reader could."],
    )


CAUSE = Cause(name="layer-outputs", precedence=92, from_peak=_from_peak)
