"""Runs the rules over one process, and puts first what explains its death."""

import itertools
from collections.abc import Iterable, Iterator

from oomwise.diagnose import rescues
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.growth import GrowthKind, find_growths
from oomwise.diagnose.recording.process_view import Death, ProcessView
from oomwise.diagnose.rules import (
    checkpoints,
    evaluation,
    exhaustion,
    leak,
    leftovers,
    long_batch,
    reference_cycle,
    resume_peak,
    retained_graph,
    training_cost,
    trial_leak,
    unheld_growth,
    workers,
)

_GROWTH_RULES = {
    GrowthKind.TRIALS: trial_leak.diagnose,
    GrowthKind.CYCLE: reference_cycle.diagnose,
    GrowthKind.PLAIN: leak.diagnose,
}
_STEPS_AFTER_RESUME = 50
# A holder of this share of a request may be what is being copied.
_OVERSIZED_SHARE = 0.25
# These show at the very moment of a failure, however few bytes they had reached by then.
_IMMEDIATE_CAUSES = ("long-batch", "resume-peak")
# These stay true whatever else is wrong.
_OUTSIDE_CAUSES = ("oversized-request", "other-process", "ranks-on-one-gpu", "memory-cap", "fragmentation", "shm-full")


def conclude(subject: ProcessView, results: list[Result], explain_kill: bool) -> Iterator[Result]:
    """`results` are those of `apply_rules`."""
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


def _explain_rescues(subject: ProcessView) -> list[Finding]:
    """The verdict that the run would have had, if a rescued failure had ended it."""
    findings: dict[str, Finding] = {}
    for earlier, rescue in rescues.moments_of_failure(subject):
        assert earlier.death is not None
        results = [result for result in apply_rules(earlier) if isinstance(result, Finding)]
        cause = _explain_death(earlier, earlier.death, sorted(results, key=_precedence))[0]
        cause.evidence.append(rescues.describe(rescue))
        findings.setdefault(cause.cause, cause)
    return list(findings.values())


def apply_rules(subject: ProcessView) -> Iterator[Result]:
    growths = find_growths(subject)
    graphs = (growth for growth in growths if growth.kind is GrowthKind.GRAPH)
    graph_results = [result for growth in graphs for result in retained_graph.diagnose(growth, growths)]
    yield from graph_results
    for growth in growths:
        if growth.kind in _GROWTH_RULES:
            yield from _GROWTH_RULES[growth.kind](growth)
        elif growth.kind is GrowthKind.EVALUATION:
            yield from evaluation.diagnose_accumulation(growth, growths)
    yield from checkpoints.diagnose(subject)
    yield from resume_peak.diagnose(subject)
    yield from evaluation.diagnose_gradients(subject, growths)
    yield from long_batch.diagnose(subject)
    yield from workers.diagnose(subject)
    yield from leftovers.diagnose(subject)
    if not any(isinstance(result, Finding) for result in graph_results):  # graphs account for the heap that they pin
        yield from unheld_growth.diagnose_malloc(subject, growths)
        yield from unheld_growth.diagnose_native(subject, growths)


def _precedence(finding: Finding) -> tuple[bool, bool, int]:
    """Largest first, except that a checkpoint which stays costs every step, and its loading only a moment."""
    return finding.confidence == "possible", finding.cause == "resume-peak", -(finding.bytes or 0)


def _training_costs(subject: ProcessView, device: str) -> Iterator[Result]:
    return itertools.chain(
        training_cost.diagnose_optimizer(subject, device), training_cost.diagnose_logits(subject, device)
    )


def causes_of_death(subject: ProcessView, death: Death, results: Iterable[Result]) -> list[Finding]:
    return [
        finding
        for finding in results
        if isinstance(finding, Finding)
        and finding.where == subject.where(death.device)
        and (finding.cause in _IMMEDIATE_CAUSES or subject.matters(death.device, finding.bytes or 0))
        and finding.holder not in leftovers.made_by_the_failure(subject)
    ]


def _explain_death(subject: ProcessView, death: Death, findings: list[Finding]) -> list[Finding]:
    """Put first what explains the death. If nothing does, say what the failure itself shows."""
    causes = causes_of_death(subject, death, findings)
    if death.failure:
        symptom = exhaustion.diagnose_failure(subject, death, death.failure)
    else:
        symptom = exhaustion.diagnose_kill(subject.launch, subject)
    if symptom.cause == "oversized-request":  # freeing what others hold would not have made room for it
        least_bytes = _OVERSIZED_SHARE * (symptom.bytes or 0)
        causes = [one for one in causes if one.cause in _IMMEDIATE_CAUSES or (one.bytes or 0) >= least_bytes]
    if not causes:
        costs = itertools.chain(long_batch.diagnose_unexplained_death(subject), _training_costs(subject, death.device))
        causes = [result for result in costs if isinstance(result, Finding)][:1]
        if symptom.cause in _OUTSIDE_CAUSES and symptom.cause != "oversized-request":
            causes.insert(0, symptom)
    is_accounted_for = symptom.cause == "oversized-request" and any(one.cause == "long-batch" for one in causes)
    if not causes or (symptom.cause in _OUTSIDE_CAUSES and symptom not in causes and not is_accounted_for):
        causes.append(symptom)
    if death.steps_done <= _STEPS_AFTER_RESUME:
        fresh = checkpoints.fresh_run_evidence(subject, death.device)
        causes[0].evidence += [line for line in fresh if line not in causes[0].evidence]
    return causes + [finding for finding in findings if finding not in causes]
