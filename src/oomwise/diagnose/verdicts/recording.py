"""The verdict on a recording: every attempt, node and rank of it, with the root cause first."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

from oomwise._base import progress
from oomwise._base.devices import HOST, SIMULATED
from oomwise._base.gc_pause import gc_paused
from oomwise._base.wording import count
from oomwise.diagnose.cause import AtDeath
from oomwise.diagnose.findings import Finding, FirstFailure, RecordedDevice, Report
from oomwise.diagnose.fixes import hunks_for, render
from oomwise.diagnose.profiles import describe_offloading
from oomwise.diagnose.recording.attempts import Attempt, find_attempts
from oomwise.diagnose.recording.growth import find_growths
from oomwise.diagnose.recording.kills import was_killed_for_memory
from oomwise.diagnose.recording.outcome import classify_end, describe_caveats, describe_outcome, is_death_a_guess
from oomwise.diagnose.recording.process_view import ProcessView, SilentEnd
from oomwise.diagnose.recording.rank_failures import (
    RankFailure,
    describe_rank_failures,
    find_rank_failures,
    first_to_fail,
)
from oomwise.diagnose.registry import cause_of
from oomwise.diagnose.verdicts.merging import OwnedFinding, merge_findings, merge_notes
from oomwise.diagnose.verdicts.process import causes_of_death, conclude, detect, explain_silent_end
from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import LaunchEnd, Level, ProcessExit, Sample
from oomwise.source.project import Project

# A rank that was stopped when another failed has had its last search at about half of the growth.
_SAME_GROWTH_SHARE = 0.3


def explain_recording(recording: Recording) -> Report:
    with gc_paused():
        return explain_attempts(recording, find_attempts(recording))


def explain_attempts(recording: Recording, attempts: list[Attempt]) -> Report:
    """Returns the verdict, and leaves the views of each attempt in order of suspicion."""
    report, owned, notes = Report(), list[OwnedFinding](), list[str]()
    several_nodes = len({node for attempt in attempts for node in attempt.nodes}) > 1
    devices: dict[str, RecordedDevice] = {}
    last_death = ""
    for number, attempt in enumerate(attempts, 1):
        failures = find_rank_failures(attempt)
        _put_suspects_first(attempt, failures)
        results = list(_diagnose_attempt(attempt))
        found = [result for result in results if isinstance(result, OwnedFinding)]
        found += _also_growing(found, attempt)
        notes += [result for result in results if isinstance(result, str)]
        notes += describe_offloading(attempt) if number == len(attempts) else ()
        died = any(view.death for view in attempt.views) or any(one.view is None for one in found)
        owned = found + owned if died or not report.out_of_memory else owned + found
        is_guess = died and is_death_a_guess(attempt)
        if died:
            report._is_guess = is_guess and (report._is_guess or not report.out_of_memory)
        order = describe_rank_failures(failures, len(attempt.nodes) > 1) if failures else ""
        if failures and (died or not report.out_of_memory):
            report.first_failure = _describe_first(failures)
        if number == len(attempts):
            lead = attempt.views[0].launch if attempt.views else attempt.launches[0]
            parts = (describe_outcome(lead, attempt.views), order, "" if died else last_death)
            report.outcome = " ".join(filter(None, parts))
            report._job_end = classify_end(lead, attempt.views)
        elif died:
            ran = "may have run" if is_guess else "ran"
            last_death = f"Attempt {number} of {len(attempts)} {ran} out of memory. {order}".rstrip()
        elif order:
            notes.append(f"Attempt {number} of {len(attempts)}: {order}")
        report.out_of_memory |= died
        failed = next((one for one in attempt.views if one.death and one.death.failure), None)
        if failed and failed.death and failed.death.failure:
            report.figures = failed.figures_at(failed.death.failure).to_dict()
        for view in attempt.views:
            _add_devices(devices, view, several_nodes)
    all_ranks = {rank for attempt in attempts for rank in attempt.ranks}
    report.findings = merge_findings(owned, all_ranks, names_nodes=several_nodes or bool(all_ranks))
    project = _project_of(recording)
    for finding in report.findings:
        finding.fix = render(finding._remedies, project)
        report._has_edit |= any(hunks_for(one, project) for one in finding._remedies if not one.discards_data)
    report.devices = devices
    report.notes = merge_notes([*notes, *_describe_recording(recording, attempts)])
    return report


def _project_of(recording: Recording) -> Project:
    """Locations are relative to the job's working folder, which is usually above the recording or is this one."""
    headers = (process.header for launch in recording.launches.values() for process in launch.processes)
    folders = [*recording.folder.absolute().parents, recording.folder, Path()]
    return Project(folders, max((header.time for header in headers), default=math.inf))


def _also_growing(found: list[OwnedFinding], attempt: Attempt) -> list[OwnedFinding]:
    """Returns each growth for the other ranks that have it too, where it was still too small for a finding."""
    named = {(id(one.view), one.finding.holder) for one in found}
    leads = {one.finding.holder: one.finding for one in reversed(found) if one.finding.forecast and one.finding.holder}
    more = []
    for view in attempt.views if leads else ():
        is_missing = view.rank is not None and any((id(view), holder) not in named for holder in leads)
        for growth in find_growths(view) if is_missing else ():
            lead = leads.get(growth.holder.path)
            if (
                lead
                and (id(view), lead.holder) not in named
                and growth.total_bytes >= _SAME_GROWTH_SHARE * (lead.bytes or 0)
            ):
                more.append(OwnedFinding(dataclasses.replace(lead, bytes=growth.total_bytes), view, view.node))
    return more


def _put_suspects_first(attempt: Attempt, failures: list[RankFailure]) -> None:
    """Sorts first the processes that memory ended: one whose allocation failed, then the earliest, then the largest."""
    failed_at = {id(failure.view): failure.order for failure in failures}

    def suspicion(one: ProcessView) -> tuple[bool, bool, float, int]:
        has_failure = bool(one.death and one.death.failure)
        peak_bytes = max(map(one.peak, one.accelerators or [HOST])) if not one.death else one.peak(HOST)
        return not one.death, not has_failure, failed_at.get(id(one), float("inf")), -peak_bytes

    attempt.views.sort(key=suspicion)
    for view in attempt.views[1:]:
        view.may_replay = view.rank is None


def _describe_first(failures: list[RankFailure]) -> FirstFailure:
    view = failures[0].view
    rank = view.rank if len(first_to_fail(failures)) == 1 else None
    return {"rank": rank, "node": view.node, "out_of_memory": view.death is not None}


def _diagnose_attempt(attempt: Attempt) -> Iterator[OwnedFinding | str]:
    place = {id(view): index for index, view in enumerate(attempt.views)}
    launches = sorted(attempt.by_launch(), key=lambda entry: place[id(entry[1][0])] if entry[1] else len(place))
    for launch, views in progress.counting(launches, "diagnosing"):
        if views or not launch.processes:
            yield from describe_caveats(launch, views)
            yield from _diagnose_launch(launch, views)


def _diagnose_launch(launch: LaunchLog, views: list[ProcessView]) -> Iterator[OwnedFinding | str]:
    results = {id(view): detect(view) for view in views}
    dead = [(view, view.death) for view in views if view.death]
    # One kill takes every process, and the cause may lie in any of them.
    guilty = (one for one, death in dead if death.failure or causes_of_death(one, death, results[id(one)]))
    culprit = next(guilty, dead[0][0] if dead else None)
    for view in sorted(views, key=lambda one: one is not culprit):
        is_kill_of_several = len(dead) > 1 and view.death is not None and view.death.failure is None
        for result in conclude(view, results[id(view)], explains_kill=view is culprit):
            if isinstance(result, Finding):
                is_shared = is_kill_of_several and cause_of(result).at_death is AtDeath.SYMPTOM
                yield OwnedFinding(result, None if is_shared else view, view.node)
            else:
                is_common = len(view.peers) > 1 and all(result in results.get(id(one), ()) for one in view.peers)
                yield result if view.rank is None or is_common else f"Rank {view.rank}: {result}"
    if dead or any(view.was_restarted for view in views):
        return
    node = views[0].node if views else launch.header.node if launch.header else None
    # A killed rank that has a record is the death of its own attempt.
    is_accounted_for = any(process.header.pid in launch.killed_ranks() for process in launch.processes)
    kill_confidence = None if is_accounted_for else was_killed_for_memory(launch)
    if finding := explain_silent_end(SilentEnd(launch.last(LaunchEnd), launch.all(Sample), kill_confidence)):
        yield OwnedFinding(finding, None, node)


def _describe_recording(recording: Recording, attempts: list[Attempt]) -> Iterator[str]:
    if recording.stride > 1:
        yield f"The recording is large: oomwise read every new peak, and one in {recording.stride} of the other steps."
    if len(attempts) > 1 and len(attempts) != len(recording.launches):
        yield f"The job was started {len(attempts)} times, and the verdict covers them all."
    elif len(attempts) > 1:
        yield f"This folder holds {len(recording.launches)} launches, and the verdict covers them all."
    if recording.damaged_records:
        yield f"Skipped {count(recording.damaged_records, 'damaged record')}."


def _add_devices(devices: dict[str, RecordedDevice], view: ProcessView, several_nodes: bool) -> None:
    """Adds the process's devices. Where processes share one, the highest peak stands for it."""
    ended = view.process.last(ProcessExit)
    for device, peak in view.peaks.items():
        key = device.rpartition(":")[2]
        key = f"{view.node}:{key}" if several_nodes else key
        final = ended.memory.get(device, Level(None, None)) if ended else Level(None, None)
        items = anatomy.items() if (anatomy := view.peak_view(device)) else []
        if key not in devices or (peak.reserved or 0) > (devices[key]["peak_reserved"] or 0):
            devices[key] = {
                "peak_allocated": peak.allocated,
                "peak_reserved": peak.reserved,
                "final_allocated": final.allocated,
                "final_reserved": final.reserved,
                "roles": view.roles(device) or None,
                "items": [{"label": label, "bytes": size} for label, size in items if size] or None,
                "simulated": view.where(device) == SIMULATED,
            }
