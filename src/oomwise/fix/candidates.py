"""Lists the edits to try for a finding."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Remedy, SetEnv
from oomwise.source.files import CannotEdit
from oomwise.source.project import Project, Rewrite, all_of
from oomwise.source.rewrites.calls import add_at_top


class Candidate(NamedTuple):
    remedies: tuple[Remedy, ...]
    project: Project


def _rewrite_of(remedy: Remedy, script: str | None) -> Rewrite | None:
    if isinstance(remedy, SetEnv) and remedy.value and script:
        return partial(add_at_top, script, ["import os", f'os.environ["{remedy.name}"] = "{remedy.value}"'])
    return remedy.rewrite


def candidates_for(finding: Finding, project: Project, script: str | None) -> Iterator[Candidate]:
    """Yields each remedy's edit in the order of the fix. One that only goes with another is added to that one."""
    lead: tuple[Remedy, Rewrite] | None = None
    for remedy in finding._remedies:
        if (rewrite := _rewrite_of(remedy, script)) is None or (remedy.is_addition and lead is None):
            continue
        together = [lead, (remedy, rewrite)] if remedy.is_addition and lead else [(remedy, rewrite)]
        try:
            edited = project.with_changes(all_of([one for _, one in together], project))
        except CannotEdit:
            continue
        lead = lead or (remedy, rewrite)
        yield Candidate(tuple(one for one, _ in together), edited)
