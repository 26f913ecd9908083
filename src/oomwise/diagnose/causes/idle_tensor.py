"""Something is left over from an earlier step, phase or set-up, and lies idle under the peak."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.edits import site_of
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice, Edit, Fix
from oomwise.diagnose.peak import PeakView, largest_by, quote, size_of
from oomwise.diagnose.recording.holder_paths import expression_of
from oomwise.evidence.part_kinds import DEAD, HANDLED_ERROR, UNREAD
from oomwise.source.project import all_of
from oomwise.source.rewrites import graphs
from oomwise.source.rewrites import holders as rewrites

if TYPE_CHECKING:
    from oomwise.evidence.records import Part

_MOST_NAMED = 3


def _from_peak(peak: PeakView) -> Finding | None:
    dead = [part for part in peak.parts if part.need == DEAD]
    if peak.matters(size_of(dead)):
        return _never_read(peak, dead)
    if (peak.anatomy.step, peak.anatomy.phase) == (0, "other"):  # a framework's step may yet read any of it
        return None
    # Data may be kept on a device on purpose, so without a failure there is nothing to say about it.
    unread = [one for one in peak.parts if one.need == UNREAD and one.role != "gradients" and not one.copy_bytes]
    unread = [one for one in unread if one.holder and (one.device != HOST or one.role != "tensors")]
    return _not_read_in_step(peak, unread) if peak.ran_out and peak.matters(size_of(unread)) else None


def _describe(parts: list[Part]) -> tuple[str, list[str]]:
    holders = largest_by(parts, lambda part: part.holder)
    named = [(path, size) for path, size in holders[:_MOST_NAMED] if size >= holders[0][1] / 10]
    evidence = []
    if len(named) > 1:
        evidence.append(f"{', '.join(f'{quote(path)} has {format_size(size)}' for path, size in named)}.")
    if graph_bytes := size_of(part for part in parts if part.role == "activations"):
        evidence.append(
            f"{format_size(graph_bytes)} is in an autograd graph that no backward pass has freed, "
            "or that one has kept with retain_graph=True."
        )
    names = " and ".join(quote(path) for path, _ in named)
    return f"{names[0].upper()}{names[1:]} hold{'s' * (len(named) == 1)}", evidence


def _never_read(peak: PeakView, parts: list[Part]) -> Finding:
    holds, evidence = _describe(parts)
    by_line: dict[str | None, list[str]] = {}
    for variable in (one for one in peak.anatomy.dead if one.path != HANDLED_ERROR):
        by_line.setdefault(variable.free_after, []).append(expression_of(variable.path))
    fix: Fix = []
    if unplaced := by_line.pop(None, None):
        fix.append(Advice("After its last use", f"del {', '.join(unplaced)}", changes_results=False))
    if by_line:
        deletions = [partial(rewrites.delete_after, line, ", ".join(names)) for line, names in by_line.items() if line]
        example = f"del {', '.join(name for names in by_line.values() for name in names)}"
        fix.insert(
            0, Edit("Let go after the last use", example, rewrite=partial(all_of, deletions), changes_results=False)
        )
    if any(one.path == HANDLED_ERROR for one in peak.anatomy.dead):
        comment = "Try again after the `except` block has ended. Inside it, the error keeps the failed try's tensors"
        fix.append(Advice(comment, changes_results=False))
    return CAUSE.finding(
        peak.where,
        f"{holds} {format_size(size_of(parts))} that nothing will read again.",
        fix or [Advice("Delete it after its last use", changes_results=False)],
        bytes=size_of(parts),
        holder=parts[0].holder,
        location=parts[0].location,
        confidence="likely" if peak.anatomy.is_cut_short else "measured",
        evidence=[f"It was still there {peak.moment}, although no later line uses its value.", *evidence],
    )


def _not_read_in_step(peak: PeakView, parts: list[Part]) -> Finding:
    holds, evidence = _describe(parts)
    name = expression_of(parts[0].holder or "")
    advice = "Keep it on the host, and move it over when it is needed"
    rewrite = None
    if parts[0].role == "activations":
        advice = f"Store `{name}` detached, or set it to None once it has been used"
        rewrite = partial(graphs.detach, site_of(parts[0]), "{}.detach()")
    return CAUSE.finding(
        peak.where,
        f"{holds} {format_size(size_of(parts))} that the training step does not seem to read.",
        [Edit(advice, rewrite=rewrite, changes_results=False)],
        bytes=size_of(parts),
        holder=parts[0].holder,
        location=parts[0].location,
        confidence="likely",
        evidence=[*evidence, f"To be sure, set `{name}` to None for a step, and see that nothing fails."],
    )


CAUSE = Cause(name="idle-tensor", precedence=84, from_peak=_from_peak)
