"""Gradients are computed and kept for weights that nothing updates."""

from __future__ import annotations

from functools import partial

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import site_of
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Edit, Fix
from oomwise.diagnose.peak import PeakView, quote, size_of
from oomwise.diagnose.recording.holder_paths import expression_of, names_in
from oomwise.source.project import Rewrite, all_of
from oomwise.source.rewrites import graphs


def _from_peak(peak: PeakView) -> Finding | None:
    parts = [part for part in peak.parts if part.role == "gradients" and part.is_untrained]
    if not peak.matters(size_bytes := size_of(parts)):
        return None
    holder = parts[0].holder
    name = quote(holder) if holder else "The model"
    return CAUSE.finding(
        peak.where,
        f"{name} has {format_size(size_bytes)} of gradients that no optimizer takes.",
        _fix(peak, parts[0].location),
        bytes=size_bytes,
        holder=holder,
        location=parts[0].location,
        confidence="likely",
        evidence=[
            "To leave a weight out of the optimizer does not stop its gradient from being computed.",
            "If you clip by the norm of all gradients, these count in it, and freezing changes that norm.",
        ],
    )


def _fix(peak: PeakView, location: str | None) -> Fix:
    comment = "Freeze the weights that are not trained. Gradients still flow through them"
    example, rewrite = "module.requires_grad_(False)", _freeze(peak)
    careful = rewrite and partial(graphs.unless_gradients_are_read, location, rewrite)
    reason = "if your code reads or clips these gradients"
    return [
        Edit(comment, example, rewrite=careful, changes_results=False),
        Edit(comment, example, rewrite=rewrite, changes_results=True, reason=reason, is_alternative=True),
    ]


def _freeze(peak: PeakView) -> Rewrite | None:
    weights = [part for part in peak.parts if part.role == "parameters" and not part.is_frozen]
    untrained = {part.holder: part for part in reversed(weights) if part.is_untrained and part.holder}
    if not untrained:
        return None
    if all(part.is_untrained for part in weights if part.holder in untrained):
        return partial(
            all_of, [partial(graphs.freeze, site_of(one), names_in(path)[0]) for path, one in untrained.items()]
        )
    return partial(
        graphs.freeze_untrained, site_of(next(iter(untrained.values()))), list(map(expression_of, untrained))
    )


CAUSE = Cause(name="unused-gradients", precedence=83, from_peak=_from_peak)
