"""Runs the rules over a recording, and puts the root cause first."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from oomwise.diagnose import rescues
from oomwise.diagnose.findings import Finding, Report, Result
from oomwise.diagnose.growth import Kind, find_growths
from oomwise.diagnose.outcome import caveats, describe_outcome
from oomwise.diagnose.rules import (
    checkpoints,
    evaluation,
    exhaustion,
    leak,
    long_batch,
    reference_cycle,
    retained_graph,
    training_cost,
    trial_leak,
    unheld_growth,
    workers,
)
from oomwise.diagnose.subject import Death, Subject, was_killed_for_memory
from oomwise.diagnose.wording import count
from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import HOST, SIMULATED, Exit, Level

_GROWTH_RULES = {
    Kind.TRIALS: trial_leak.diagnose,
    Kind.CYCLE: reference_cycle.diagnose,
    Kind.PLAIN: leak.diagnose,
}
# These show at the very moment of a failure, however few bytes they had reached by then.
_IMMEDIATE_CAUSES = ("long-batch", "resume-peak")
# These stay true whatever else is wrong.
_OUTSIDE_CAUSES = ("oversized-request", "other-process", "ranks-on-one-gpu", "memory-cap", "fragmentation", "shm-full")


def diagnose(recording: Recording) -> Report:
    report = Report()
    several_nodes = len({one.header.node for launch in recording.launches.values() for one in launch.processes}) > 1
    results: list[Result] = []
    for launch in recording.launches.values():
        subjects = [Subject(launch, process) for process in launch.processes]
        # The process that died comes first; of several, one whose allocation failed, then the largest.
        subjects.sort(key=lambda one: (not one.death, not (one.death and one.death.failure), -one.peak(HOST)))
        report.outcome = describe_outcome(launch, subjects)
        found = list(_diagnose_launch(launch, subjects, several_nodes))
        died = bool(was_killed_for_memory(launch)) or any(subject.death for subject in subjects)
        died |= any(isinstance(result, Finding) and result.cause == "shm-full" for result in found)
        results = found + results if died or not report.out_of_memory else results + found
        report.out_of_memory |= died
        if subjects and (death := subjects[0].death) and death.failure:
            report.figures = exhaustion.figures_of(subjects[0], death.failure).to_dict()
        for subject in subjects:
            _add_devices(report.devices, subject, several_nodes)
    if len(recording.launches) > 1:
        results.append(f"This folder holds {len(recording.launches)} launches, and the verdict covers them all.")
    if recording.damaged_records:
        results.append(f"Skipped {count(recording.damaged_records, 'damaged record')}.")
    report.findings = _merged(result for result in results if isinstance(result, Finding))
    report.notes = list(dict.fromkeys(result for result in results if isinstance(result, str)))
    return report


def _diagnose_launch(launch: LaunchLog, subjects: list[Subject], several_nodes: bool) -> Iterator[Result]:
    yield from caveats(launch, subjects)
    is_explained = False
    for subject in subjects:
        for result in _diagnose_process(subject, explain_kill=not is_explained):
            if isinstance(result, Finding):
                result.rank = subject.process.header.rank
                result.node = subject.process.header.node if several_nodes else None
            yield result
        is_explained |= subject.death is not None
    if not is_explained and was_killed_for_memory(launch):
        yield exhaustion.diagnose_kill(launch, None)
    elif not is_explained and (finding := exhaustion.diagnose_shared_memory(launch)):
        yield finding


def _diagnose_process(subject: Subject, explain_kill: bool) -> Iterator[Result]:
    results = list(_apply_rules(subject))
    yield from (result for result in results if isinstance(result, str))
    findings = sorted((result for result in results if isinstance(result, Finding)), key=_precedence)
    death = subject.death
    if death is not None and (death.failure or explain_kill):
        findings = _explain_death(subject, death, findings)
    elif death is None and (rescued := _explain_rescues(subject)):
        causes = {finding.cause for finding in rescued}
        findings = rescued + [finding for finding in findings if finding.cause not in causes]
    elif death is None and not findings:
        for device in filter(subject.is_near_limit, subject.devices):
            yield next(_training_costs(subject, device), None) or exhaustion.diagnose_nearly_full(subject, device)
    yield from findings


def _explain_rescues(subject: Subject) -> list[Finding]:
    """The verdict that the run would have had, if a rescued failure had ended it."""
    findings: dict[str, Finding] = {}
    for earlier, rescue in rescues.moments_of_failure(subject):
        assert earlier.death is not None
        results = [result for result in _apply_rules(earlier) if isinstance(result, Finding)]
        cause = _explain_death(earlier, earlier.death, sorted(results, key=_precedence))[0]
        cause.evidence.append(rescues.describe(rescue))
        findings.setdefault(cause.cause, cause)
    return list(findings.values())


def _apply_rules(subject: Subject) -> Iterator[Result]:
    growths = find_growths(subject)
    graphs = (growth for growth in growths if growth.kind is Kind.GRAPH)
    graph_results = [result for growth in graphs for result in retained_graph.diagnose(growth, growths)]
    yield from graph_results
    for growth in growths:
        if growth.kind in _GROWTH_RULES:
            yield from _GROWTH_RULES[growth.kind](growth)
        elif growth.kind is Kind.EVALUATION:
            yield from evaluation.diagnose_accumulation(growth, growths)
    yield from checkpoints.diagnose_retained(subject)
    yield from checkpoints.diagnose_peak(subject)
    yield from evaluation.diagnose_gradients(subject, growths)
    yield from long_batch.diagnose(subject)
    yield from workers.diagnose(subject)
    if not any(isinstance(result, Finding) for result in graph_results):  # graphs account for the heap that they pin
        yield from unheld_growth.diagnose_malloc(subject, growths)
        yield from unheld_growth.diagnose_native(subject, growths)


def _precedence(finding: Finding) -> tuple[bool, bool, int]:
    """Largest first, except that a checkpoint which stays costs every step, and its loading only a moment."""
    return finding.confidence == "possible", finding.cause == "resume-peak", -(finding.bytes or 0)


def _training_costs(subject: Subject, device: str) -> Iterator[Result]:
    return itertools.chain(
        training_cost.diagnose_optimizer(subject, device), training_cost.diagnose_logits(subject, device)
    )


def _explain_death(subject: Subject, death: Death, findings: list[Finding]) -> list[Finding]:
    """Put first what explains the death. If nothing does, say what the failure itself shows."""
    where = subject.where(death.device)
    causes = [
        finding
        for finding in findings
        if finding.where == where
        and (finding.cause in _IMMEDIATE_CAUSES or subject.matters(death.device, finding.bytes or 0))
    ]
    if death.failure:
        symptom = exhaustion.diagnose_failure(subject, death, death.failure)
    else:
        symptom = exhaustion.diagnose_kill(subject.launch, subject)
    if not causes:
        costs = itertools.chain(long_batch.diagnose_unexplained_death(subject), _training_costs(subject, death.device))
        causes = [result for result in costs if isinstance(result, Finding)][:1]
        if symptom.cause in _OUTSIDE_CAUSES and symptom.cause != "oversized-request":
            causes.insert(0, symptom)
    if not causes or (symptom.cause in _OUTSIDE_CAUSES and symptom not in causes):
        causes.append(symptom)
    return causes + [finding for finding in findings if finding not in causes]


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """A fault that several processes share is one finding."""
    merged: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        first = merged.setdefault((finding.cause, finding.where, finding.holder, finding.location), finding)
        if first.rank != finding.rank:
            first.rank = None
        if first.node != finding.node:
            first.node = None
    return list(merged.values())


def _add_devices(devices: dict[str, dict[str, Any]], subject: Subject, several_nodes: bool) -> None:
    """Where processes share a device, the one with the highest peak stands for it."""
    ended = subject.process.last(Exit)
    for device, peak in subject.peaks.items():
        key = device.rpartition(":")[2]
        key = f"{subject.process.header.node}:{key}" if several_nodes else key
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
