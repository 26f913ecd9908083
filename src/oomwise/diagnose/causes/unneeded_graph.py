"""Activations are kept for gradients that no optimizer takes."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import site_of
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice, Edit, Fix
from oomwise.diagnose.peak import PeakView, largest_by, module_name, quote, size_of
from oomwise.diagnose.recording.holder_paths import names_in
from oomwise.evidence.part_kinds import DEAD, FOR_INPUTS, FOR_NO_LOSS
from oomwise.source.project import all_of
from oomwise.source.rewrites import graphs

if TYPE_CHECKING:
    from oomwise.evidence.records import Part

_EXAMPLE = "with torch.no_grad(): ..."


def _from_peak(peak: PeakView) -> Finding | None:
    parts = [part for part in peak.parts if part.purpose and part.need != DEAD]
    if not peak.matters(size_bytes := size_of(parts)):
        return None
    # A backward pass that serves no optimizer at all was asked for, to get those very gradients.
    if peak.anatomy.phase == "backward" and all(part.purpose for part in peak.parts if part.role == "activations"):
        return None
    if 2 * size_of(apart := [part for part in parts if part.purpose == FOR_NO_LOSS]) > size_bytes:
        return _apart_from_loss(peak, apart)
    branches = largest_by(parts, lambda part: part.branch)
    lead = next((part for part in parts if branches and part.branch == branches[0][0]), parts[0])
    name = f"`{module_name(path)}`" if (path := lead.branch or lead.module) else "A part of the model"
    location = lead.branch_location or lead.location
    if lead.purpose == FOR_INPUTS:
        why = "Its weights are frozen, but a tensor that goes into it, or is made inside it, requires gradients."
    else:
        why = (
            "Its weights require gradients, but no optimizer has them. `.eval()` and a later `.detach()` save nothing."
        )
    others = [f"`{module_name(path)}` {format_size(size)}" for path, size in branches[1:3]]
    fix: Fix = [
        Advice("Freeze the weights that are not trained", "module.requires_grad_(False)", changes_results=False)
    ]
    if lead.branch and location:
        calls = dict.fromkeys((one.branch_location, one.branch) for one in (lead, *parts) if one.branch)
        rewrite = partial(all_of, [partial(graphs.call_without_gradients, at, names_in(path)) for at, path in calls])
        fix = [Edit(f"Call {name} without gradients", _EXAMPLE, rewrite=rewrite, changes_results=False)]
    elif lead.purpose == FOR_INPUTS:
        fix = [Advice("Remove the requires_grad_() call or the hook that turns them on", changes_results=False)]
    return CAUSE.finding(
        peak.where,
        f"{name} keeps {format_size(size_bytes)} of activations for gradients that no optimizer takes.",
        fix,
        bytes=size_bytes,
        holder=lead.branch or lead.module,
        location=location,
        confidence="likely",
        evidence=[
            why,
            *([f"The same goes for {', '.join(others)}."] if others else []),
            "This is wrong only if your code reads those gradients itself.",
        ],
    )


def _apart_from_loss(peak: PeakView, parts: list[Part]) -> Finding:
    holder = largest_by(parts, lambda part: part.holder)[0][0]
    lead = next(part for part in parts if part.holder == holder)
    edit = Edit(
        "Compute it without gradients, or from detached inputs",
        _EXAMPLE,
        rewrite=partial(graphs.run_without_gradients, site_of(lead)),
        changes_results=True,
        reason="if the same line also computes something that feeds the loss",
    )
    return CAUSE.finding(
        peak.where,
        f"{quote(holder)} keeps {format_size(size_of(parts))} of activations, and does not seem to feed any loss.",
        [edit],
        bytes=size_of(parts),
        holder=holder,
        location=lead.location,
        confidence="likely",
        evidence=[
            "No line of your code leads from it to `backward()`. If one did, the fix would change the gradients."
        ],
    )


CAUSE = Cause(name="unneeded-graph", precedence=82, from_peak=_from_peak)
