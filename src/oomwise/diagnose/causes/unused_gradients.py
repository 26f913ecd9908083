"""Gradients are computed and kept for weights that nothing updates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice
from oomwise.diagnose.peak import PeakView, quote, size_of

if TYPE_CHECKING:
    pass


def _from_peak(peak: PeakView) -> Finding | None:
    parts = [part for part in peak.parts if part.role == "gradients" and part.is_untrained]
    if not peak.matters(size_bytes := size_of(parts)):
        return None
    holder = parts[0].holder
    name = quote(holder) if holder else "The model"
    return CAUSE.finding(
        peak.where,
        f"{name} has {format_size(size_bytes)} of gradients that no optimizer takes.",
        [
            Advice(
                "Freeze the weights that are not trained. Gradients still flow through them",
                "module.requires_grad_(False)",
                changes_results=False,
            )
        ],
        bytes=size_bytes,
        holder=holder,
        location=parts[0].location,
        confidence="likely",
        evidence=[
            "To leave a weight out of the optimizer does not stop its gradient from being computed.",
            "If you clip by the norm of all gradients, these count in it, and freezing changes that norm.",
        ],
    )


CAUSE = Cause(name="unused-gradients", precedence=83, from_peak=_from_peak)
