"""The verdict on a recording: every attempt, node and rank of it, with the root cause first."""

from collections.abc import Iterator
from typing import Any

from oomwise._base import progress
from oomwise._base.devices import HOST, SIMULATED
from oomwise._base.gc_pause import gc_paused
from oomwise._base.wording import count
from oomwise.diagnose.findings import Finding, Report
from oomwise.diagnose.profiles import describe_offloading
from oomwise.diagnose.recording.attempts import Attempt, find_attempts
from oomwise.diagnose.recording.merging import Claim, merge_findings, merge_notes
from oomwise.diagnose.recording.outcome import caveats, describe_outcome
from oomwise.diagnose.recording.process_view import ProcessView, was_killed_for_memory
from oomwise.diagnose.recording.processes import apply_rules, causes_of_death, conclude
from oomwise.diagnose.recording.rank_failures import (
    RankFailure,
    describe_rank_failures,
    find_rank_failures,
    first_to_fail,
)
from oomwise.diagnose.rules import exhaustion
from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import Level, ProcessExit


def explain_recording(recording: Recording) -> Report:
    with gc_paused():
        return explain_attempts(recording, find_attempts(recording))


def explain_attempts(recording: Recording, attempts: list[Attempt]) -> Report:
    """Leaves the subjects of each attempt in order of suspicion."""
    report, claims, notes = Report(), list[Claim](), list[str]()
    several_nodes = len({node for attempt in attempts for node in attempt.nodes}) > 1
    last_death = ""
    for number, attempt in enumerate(attempts, 1):
        falls = find_rank_failures(attempt)
        _put_suspects_first(attempt, falls)
        results = list(_diagnose_attempt(attempt))
        found = [result for result in results if isinstance(result, Claim)]
        notes += [result for result in results if isinstance(result, str)]
        notes += describe_offloading(attempt) if number == len(attempts) else ()
        died = any(subject.death for subject in attempt.subjects)
        died |= any(claim.finding.cause in ("shm-full", "host-killed") for claim in found)
        claims = found + claims if died or not report.out_of_memory else claims + found
        story = describe_rank_failures(falls, len(attempt.nodes) > 1) if falls else ""
        if falls and (died or not report.out_of_memory):
            report.first_failure = _describe_first(falls)
        if number == len(attempts):
            lead = attempt.subjects[0].launch if attempt.subjects else attempt.launches[0]
            parts = (describe_outcome(lead, attempt.subjects), story, "" if died else last_death)
            report.outcome = " ".join(filter(None, parts))
        elif died:
            last_death = f"Attempt {number} of {len(attempts)} ran out of memory. {story}".rstrip()
        elif story:
            notes.append(f"Attempt {number} of {len(attempts)}: {story}")
        report.out_of_memory |= died
        failed = next((one for one in attempt.subjects if one.death and one.death.failure), None)
        if failed and failed.death and failed.death.failure:
            report.figures = exhaustion.figures_of(failed, failed.death.failure).to_dict()
        for subject in attempt.subjects:
            _add_devices(report.devices, subject, several_nodes)
    all_ranks = {rank for attempt in attempts for rank in attempt.ranks}
    report.findings = merge_findings(claims, all_ranks, names_nodes=several_nodes or bool(all_ranks))
    report.notes = merge_notes([*notes, *_remarks(recording, attempts)])
    return report


def _put_suspects_first(attempt: Attempt, falls: list[RankFailure]) -> None:
    """Those that memory ended; of several, one whose allocation failed, then the earliest, then the largest."""
    fell_at = {id(fall.subject): fall.order for fall in falls}

    def suspicion(one: ProcessView) -> tuple[bool, bool, float, int]:
        has_failure = bool(one.death and one.death.failure)
        peak_bytes = max(map(one.peak, one.accelerators or [HOST])) if not one.death else one.peak(HOST)
        return not one.death, not has_failure, fell_at.get(id(one), float("inf")), -peak_bytes

    attempt.subjects.sort(key=suspicion)
    for subject in attempt.subjects[1:]:
        subject.may_replay = subject.rank is None


def _describe_first(falls: list[RankFailure]) -> dict[str, Any]:
    subject = falls[0].subject
    rank = subject.rank if len(first_to_fail(falls)) == 1 else None
    return {"rank": rank, "node": subject.node, "out_of_memory": subject.death is not None}


def _diagnose_attempt(attempt: Attempt) -> Iterator[Claim | str]:
    place = {id(subject): index for index, subject in enumerate(attempt.subjects)}
    launches = sorted(attempt.by_launch(), key=lambda entry: place[id(entry[1][0])] if entry[1] else len(place))
    for launch, subjects in progress.counting(launches, "diagnosing"):
        if subjects or not launch.processes:
            yield from caveats(launch, subjects)
            yield from _diagnose_launch(launch, subjects)


def _diagnose_launch(launch: LaunchLog, subjects: list[ProcessView]) -> Iterator[Claim | str]:
    results = {id(subject): list(apply_rules(subject)) for subject in subjects}
    dead = [(subject, subject.death) for subject in subjects if subject.death]
    # One kill takes every process, and the cause may lie in any of them.
    guilty = (one for one, death in dead if death.failure or causes_of_death(one, death, results[id(one)]))
    culprit = next(guilty, dead[0][0] if dead else None)
    for subject in sorted(subjects, key=lambda one: one is not culprit):
        for result in conclude(subject, results[id(subject)], explain_kill=subject is culprit):
            if isinstance(result, Finding):
                is_shared = result.cause == "host-killed" and len(dead) > 1
                yield Claim(result, None if is_shared else subject, subject.node)
            else:
                is_common = len(subject.peers) > 1 and all(result in results.get(id(one), ()) for one in subject.peers)
                yield result if subject.rank is None or is_common else f"Rank {subject.rank}: {result}"
    if dead or any(subject.was_restarted for subject in subjects):
        return
    node = subjects[0].node if subjects else launch.header.node if launch.header else None
    # A killed rank that has a record is the death of its own attempt.
    is_accounted_for = any(process.header.pid in launch.killed_ranks() for process in launch.processes)
    if was_killed_for_memory(launch) and not is_accounted_for:
        yield Claim(exhaustion.diagnose_kill(launch, None), None, node)
    elif finding := exhaustion.diagnose_shared_memory(launch):
        yield Claim(finding, None, node)


def _remarks(recording: Recording, attempts: list[Attempt]) -> Iterator[str]:
    if recording.stride > 1:
        yield f"The recording is large: of the steps that set no record, one in {recording.stride} was read."
    if len(attempts) > 1 and len(attempts) != len(recording.launches):
        yield f"The job was started {len(attempts)} times, and the verdict covers them all."
    elif len(attempts) > 1:
        yield f"This folder holds {len(recording.launches)} launches, and the verdict covers them all."
    if recording.damaged_records:
        yield f"Skipped {count(recording.damaged_records, 'damaged record')}."


def _add_devices(devices: dict[str, dict[str, Any]], subject: ProcessView, several_nodes: bool) -> None:
    """Where processes share a device, the one with the highest peak stands for it."""
    ended = subject.process.last(ProcessExit)
    for device, peak in subject.peaks.items():
        key = device.rpartition(":")[2]
        key = f"{subject.node}:{key}" if several_nodes else key
        final = ended.memory.get(device, Level(None, None)) if ended else Level(None, None)
        if key not in devices or (peak.reserved or 0) > (devices[key]["peak_reserved"] or 0):
            devices[key] = {
                "peak_allocated": peak.allocated,
                "peak_reserved": peak.reserved,
                "final_allocated": final.allocated,
                "final_reserved": final.reserved,
                "roles": subject.roles(device) or None,
                "simulated": subject.where(device) == SIMULATED,
            }
