"""A second copy of the weights or of the optimizer's state is kept, or is being made, beside the first."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import site_of
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice, Edit, Fix
from oomwise.diagnose.peak import PeakView, quote
from oomwise.evidence.part_kinds import BEING_BUILT, UNREAD
from oomwise.source.project import Place, any_of
from oomwise.source.rewrites import holders

if TYPE_CHECKING:
    from oomwise.evidence.records import Part

_BETWEEN_PASSES = ("other", "save", "trial")


def _from_peak(peak: PeakView) -> Finding | None:
    # Between passes, it may be the making of a copy that fails. A copy that each step reads, such as an EMA, is needed.
    is_between = peak.ran_out and peak.anatomy.phase in _BETWEEN_PASSES and peak.anatomy.step > 0
    is_copying = is_between and any(_is_made_here(part, peak) for part in peak.parts if part.copy_bytes)
    parts = [
        one
        for one in peak.parts
        if one.copy_bytes and (one.need == UNREAD or (is_between and _is_made_here(one, peak)))
    ]
    size_bytes = sum(part.copy_bytes for part in parts) + peak.requested_bytes * is_copying
    if not peak.matters(size_bytes):
        return None
    lead = next((part for part in parts if part.is_users), parts[0])
    name, location = quote(lead.holder or ""), lead.location or peak.anatomy.location
    to_host = "{name: value.to('cpu', copy=True) for name, value in model.state_dict().items()}"
    if is_copying:
        location, summary = peak.anatomy.location, f"Memory ran out while the model's state was copied into {name}"
        evidence = "`torch.save` takes the state as it is, and needs no copy on the device."
    else:
        summary = f"{name} keeps a copy of the model's state that the training step does not seem to read"
        evidence = "Its tensors have the shapes of the weights, and no line in the training loop computes with it."
    fix: Fix = [
        Advice(f"At {location}, save it to disk at once", "torch.save(model.state_dict(), path)", changes_results=False)
    ]
    if peak.device != HOST:
        places = dict.fromkeys([*map(site_of, parts), *[Place(peak.anatomy.location)] * is_copying])
        # The same line may also make a copy that each step computes with, such as an EMA.
        needed = {site_of(one) for one in peak.parts if one.copy_bytes and one not in parts}
        rewrite = partial(any_of, [partial(holders.copy_to_host, place) for place in places if place not in needed])
        fix.insert(0, Edit("Make the copy on the host", to_host, rewrite=rewrite, changes_results=False))
    return CAUSE.finding(
        peak.where,
        f"{summary}: {'over ' * is_copying}{format_size(size_bytes)}.",
        fix,
        bytes=size_bytes,
        holder=lead.holder,
        location=location,
        confidence="measured" if is_copying else "likely",
        evidence=[evidence],
    )


def _is_made_here(part: Part, peak: PeakView) -> bool:
    """Whether it belongs to a function that is running between steps, and so is no older than that call."""
    return part.holder == BEING_BUILT or part.is_in_running_call


CAUSE = Cause(name="weights-copy", precedence=85, from_peak=_from_peak)
