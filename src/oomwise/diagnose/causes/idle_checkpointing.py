"""Activation checkpointing is switched on, and does nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice, Fix
from oomwise.diagnose.peak import PeakView, module_name, size_of

if TYPE_CHECKING:
    pass


def _from_peak(peak: PeakView) -> Finding | None:
    parts = [part for part in peak.parts if part.idle_checkpointing and not part.purpose and part.need is None]
    if not peak.matters(size_bytes := size_of(parts)):
        return None
    lead = parts[0]
    name = module_name(lead.idle_checkpointing or "")
    why = "No part of its forward pass went through `torch.utils.checkpoint`."
    fix: Fix = [Advice(f"Check that the forward pass of `{name}` reads that switch", changes_results=False)]
    summary = f"Gradient checkpointing is on for `{name}` but does nothing, so it keeps"
    if lead.beside_checkpointed:
        summary = f"Gradient checkpointing leaves out `{name}`, which keeps"
        why = "Other blocks of the same model are checkpointed."
        fix = [Advice(f"Checkpoint the blocks of `{name}` too", changes_results=False)]
    elif lead.in_eval_mode:
        why = "It is in eval mode, and models use checkpointing only in training mode."
        comment = "Put it in training mode, which also turns on any dropout and BatchNorm updates in it"
        fix = [Advice(comment, f"{name}.train()", changes_results=True)]
    return CAUSE.finding(
        peak.where,
        f"{summary} {format_size(size_bytes)} of activations.",
        fix,
        bytes=size_bytes,
        holder=lead.idle_checkpointing,
        location=lead.location,
        evidence=[why],
    )


CAUSE = Cause(name="idle-checkpointing", precedence=88, from_peak=_from_peak)
