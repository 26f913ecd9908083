"""Attention builds and keeps its full matrix of weights, which a fused kernel never makes."""

from __future__ import annotations

from functools import partial

from oomwise._base.sizes import format_size
from oomwise._base.wording import describe_shape
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import recompute
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import ROUNDING, Advice, Edit
from oomwise.diagnose.peak import PeakView, module_name, size_of
from oomwise.evidence.part_kinds import DEAD
from oomwise.source.rewrites import calls


def _from_peak(peak: PeakView) -> Finding | None:
    parts = [part for part in peak.parts if part.is_attention and part.need != DEAD and not part.purpose]
    is_inside = peak.ran_out and peak.anatomy.returns_attention
    # A request that the layer's other tensors do not dwarf is for one more map.
    size_bytes = size_of(parts) + peak.requested_bytes * (is_inside and bool(parts))
    if not peak.matters(size_bytes):
        return None
    lead = next((part for part in parts if part.module), parts[0])
    name = f"`{module_name(lead.module)}`" if lead.module else "Attention"
    location = lead.location or peak.anatomy.location
    why = "A fused kernel gives the same output, up to rounding, without them."
    if lead.returns_attention or is_inside:
        why = f"nn.MultiheadAttention returns its weights unless it is told not to. {why}"
        comment, rewrite = (
            "Unless you use the weights, do not ask for them",
            partial(calls.skip_attention_weights, location),
        )
        advice: Advice = Edit(comment, "need_weights=False", rewrite=rewrite, changes_results=True, reason=ROUNDING)
    elif peak.setup.can_checkpoint:
        comment = "Leave output_attentions off, and load the model with"
        advice = Advice(comment, 'attn_implementation="sdpa"', changes_results=True, reason=ROUNDING)
    else:
        example = "torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)"
        advice = Advice(
            "In place of the softmax and the products around it", example, changes_results=True, reason=ROUNDING
        )
    return CAUSE.finding(
        peak.where,
        f"{name} builds full attention maps of {describe_shape(lead.shape)}: {format_size(size_bytes)} so far.",
        [
            advice,
            recompute(
                peak.parts, "Or compute them again in the backward pass", location, lead.module, is_printed=False
            ),
        ],
        bytes=size_bytes,
        holder=lead.module,
        location=location,
        evidence=[why],
    )


CAUSE = Cause(name="attention-maps", precedence=89, from_peak=_from_peak)
