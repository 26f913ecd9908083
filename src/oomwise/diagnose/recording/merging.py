"""A fault that several processes share is one finding, and so is a remark that many of them make."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from oomwise._base.sizes import format_size
from oomwise._base.wording import count, describe_ranks
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.recording.process_view import ProcessView

_MOST_NOTES_ALIKE = 3
# Figures, and the names of a recording's files.
_PARTICULARS = re.compile(r"\S*\d\S*(?: [KMGT]?i?B\b)?")


class Claim(NamedTuple):
    """`subject` is None for what belongs to a whole launch."""

    finding: Finding
    subject: ProcessView | None
    node: str | None


def merge_findings(claims: Iterable[Claim], all_ranks: set[int], names_nodes: bool) -> list[Finding]:
    """The first claim of each fault speaks for the rest."""
    faults: defaultdict[tuple[object, ...], list[Claim]] = defaultdict(list)
    for claim in claims:
        finding = claim.finding
        # Each rank has batches of its own, so the one that ended the job is apart from those that others survived.
        is_fatal_batch = finding.cause == "long-batch" and claim.subject is not None and bool(claim.subject.death)
        faults[finding.cause, finding.where, finding.holder, finding.location, is_fatal_batch].append(claim)
    return [_merge(claims, all_ranks, names_nodes) for claims in faults.values()]


def _merge(claims: list[Claim], all_ranks: set[int], names_nodes: bool) -> Finding:
    finding, lead, _ = claims[0]
    ranks = {claim.subject.rank if claim.subject else None for claim in claims}
    nodes = {claim.node for claim in claims}
    finding.ranks = sorted(rank for rank in ranks if rank is not None) or None
    finding.rank = next(iter(ranks)) if len(ranks) == 1 else None
    finding.node = next(iter(nodes)) if len(nodes) == 1 and names_nodes else None
    if lead is None or finding.ranks is None or len(finding.ranks) == 1:
        return finding
    everyone = "Both ranks" if len(all_ranks) == 2 else f"All {len(all_ranks):,} ranks"
    who = everyone if ranks >= all_ranks else describe_ranks(finding.ranks).capitalize()
    finding.evidence.append(f"{who} have this; the figures above are rank {lead.rank}'s.")
    peers = set(map(id, lead.peers))
    sharers = {id(claim.subject): claim.finding.bytes or 0 for claim in reversed(claims) if id(claim.subject) in peers}
    if finding.where == "host" and finding.bytes and len(sharers) > 1:
        finding.bytes = sum(sharers.values())
        finding.evidence[-1] += f" The {len(sharers)} on {lead.node} add up to {format_size(finding.bytes)}."
    return finding


def merge_notes(notes: Iterable[str]) -> list[str]:
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for note in dict.fromkeys(notes):
        alike[_PARTICULARS.sub("#", note)].append(note)
    return [
        note
        for first, *rest in alike.values()
        for note in (
            [first, *rest] if len(rest) < _MOST_NOTES_ALIKE else [f"{first} ({count(len(rest), 'more note')} like it.)"]
        )
    ]
