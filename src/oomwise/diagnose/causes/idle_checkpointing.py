"""Activation checkpointing is switched on, and does nothing."""

from __future__ import annotations

from functools import partial

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import recompute
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice, Edit, Fix
from oomwise.diagnose.peak import PeakView, module_name, size_of
from oomwise.diagnose.recording.holder_paths import names_in
from oomwise.source.rewrites import graphs


def _from_peak(peak: PeakView) -> Finding | None:
    parts = [part for part in peak.parts if part.idle_checkpointing and not part.purpose and part.need is None]
    if not peak.matters(size_bytes := size_of(parts)):
        return None
    lead = parts[0]
    name = module_name(lead.idle_checkpointing or "")
    why = "No part of its forward pass went through `torch.utils.checkpoint`."
    fix: Fix = [
        Advice(f"Check that the forward pass of `{name}` reads that switch", changes_results=False),
        recompute(peak.parts, "Or checkpoint its blocks yourself", lead.location, lead.module, is_printed=False),
    ]
    summary = f"Gradient checkpointing is on for `{name}` but does nothing, so it keeps"
    if lead.beside_checkpointed:
        summary = f"Gradient checkpointing leaves out `{name}`, which keeps"
        why = "Other blocks of the same model are checkpointed."
        fix = [recompute(peak.parts, f"Checkpoint the blocks of `{name}` too", lead.location, lead.idle_checkpointing)]
    elif lead.in_eval_mode:
        why = "It is in eval mode, and models use checkpointing only in training mode."
        train = Edit(
            "Put it in training mode",
            f"{name}.train()",
            rewrite=partial(graphs.train_instead_of_eval, peak.anatomy.outermost_location, names_in(name)[0]),
            changes_results=True,
            reason="that also turns on any dropout and BatchNorm updates in it",
        )
        fix = [train, *fix[1:]]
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
