"""The verdict on a log: what its last failure's figures support, then what the rest of it suggests."""

import dataclasses
from collections.abc import Iterator

from oomwise._base.oom_messages import MessageKind
from oomwise._base.sizes import format_size
from oomwise._base.wording import count
from oomwise.diagnose.cause import Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.findings import Finding, JobEnd, Report
from oomwise.diagnose.logs.episodes import Episode, find_episodes
from oomwise.diagnose.logs.failure_context import FailureContext, read_context
from oomwise.diagnose.registry import CAUSES, classify
from oomwise.evidence.logs.parsed_log import ParsedLog

_PLACES = {"host": "host memory", "shm": "shared memory"}
# A few small CUDA graphs stay below this share of a card.
_PRIVATE_POOL_SHARE = 0.075


def explain_log(log: ParsedLog) -> Report:
    episodes = find_episodes(log)
    fatal = next((episode for episode in reversed(episodes) if not episode.was_survived), None)
    if fatal is None:
        return _without_failure(log, episodes)
    context = read_context(log, fatal)
    failure, reason = _explain_failure(log, context)
    figures = context.figures.to_dict()
    place = _PLACES.get(failure.where, "the GPU")
    if (index := fatal.root.details.device_index) is not None:
        place = f"GPU {index}"
    findings = [failure, *_other_failures(log, fatal), *_hints(context, reason)]
    if fatal.root.details.is_simulated:
        place = "a simulated GPU"
        for finding in findings:
            finding.where = "simulated" if finding.where == "cuda" else finding.where
    return Report(
        out_of_memory=True,
        outcome=f"The log shows a failure {'on' if 'GPU' in place else 'in'} {place}.",
        findings=findings,
        notes=list(_describe_log(log, episodes, fatal)),
        figures=figures if any(size is not None for size in figures.values()) else None,
    )


def _explain_failure(log: ParsedLog, context: FailureContext) -> tuple[Finding, Reason]:
    """Returns the finding that the error's own figures support."""
    event, sign, where = context.event, context.event.sign, context.event.sign.where or ""
    figures = dataclasses.replace(event.figures, other_processes=context.held_by_others_bytes or None)
    cause, reason = classify(FailedAllocation(where, figures, context.location, event.details.is_capped, log=context))
    if sign.kind is MessageKind.SUSPECT:
        reason = reason._replace(confidence="possible")
    what, evidence = sign.says, [*reason.evidence, *_describe_failure(log, context)]
    if not sign.is_kill and (figures.requested or where == "host"):
        what = f"A request for {format_size(figures.requested)} failed" if figures.requested else "An allocation failed"
        if sign.kind is not MessageKind.ALLOCATOR or where == "host":
            evidence.insert(0, f"{sign.says}.")
    finding = cause.finding(
        where,
        f"{what}{context.moment}: {reason.text}.",
        reason.fix,
        bytes=reason.avoidable_bytes,
        location=context.location,
        step=context.step,
        rank=context.rank,
        confidence=reason.confidence,
        evidence=evidence,
    )
    return finding, reason


def _describe_failure(log: ParsedLog, context: FailureContext) -> Iterator[str]:
    figures, details = context.event.figures, context.event.details
    if any(listed := details.listed_bytes):
        yield f"The message lists {count(len(listed), 'other process')}, with {format_size(sum(listed))}."
    if context.outside_pytorch_bytes and not context.event.sign.is_kill:
        outside = format_size(context.outside_pytorch_bytes)
        yield f"This process also holds {outside} of the device outside PyTorch's allocator."
    if figures.capacity and (details.private_pool_bytes or 0) >= _PRIVATE_POOL_SHARE * figures.capacity:
        yield f"{format_size(details.private_pool_bytes or 0)} is in private pools, such as those of CUDA graphs."
    if figures.capacity and (figures.allocated or 0) > figures.capacity:
        yield "More is allocated than the device has: the driver spills to host RAM, or some of it is unmapped."
    if len(ranks := {event.rank for event in context.episode.repeats} - {None}) > 1:
        first = "" if context.rank is None else f"; rank {context.rank} was first"
        yield f"{'' if log.is_whole else 'At least '}{count(len(ranks), 'rank')} report this error{first}."
    if context.ran_long and context.event.sign.where != "shm":
        yield f"The job reached {context.reached}, so the model itself fits."


def _hints(context: FailureContext, reason: Reason) -> Iterator[Finding]:
    for cause in CAUSES:
        if cause.from_log and (hint := cause.from_log(context, reason)):
            fix = [*hint.fix, context.rerun("To settle it")]
            where = context.event.sign.where or ""
            yield cause.finding(where, hint.summary, fix, confidence="possible", step=context.step, rank=context.rank)


def _other_failures(log: ParsedLog, episode: Episode) -> Iterator[Finding]:
    """Yields a finding for each other kind of memory that also ran out."""
    seen = {episode.root.sign.where} | ({"cuda"} if episode.root.sign.where == "hip" else set())
    for event in episode.events:
        if (
            event.sign.where not in seen
            and not event.is_handled
            and event.sign.kind in (MessageKind.ALLOCATOR, MessageKind.KILLED)
        ):
            seen.add(event.sign.where)
            yield _explain_failure(log, read_context(log, dataclasses.replace(episode, root=event)))[0]


def _describe_log(log: ParsedLog, episodes: list[Episode], fatal: Episode) -> Iterator[str]:
    if fatal.goes_on:
        yield "Training goes on after this error in the log, so the job may have caught it or been restarted."
    if len(episodes) > 1:
        yield "Memory also ran out elsewhere in this log. The verdict is on the last time that it ended the job."
    if log.is_cut:
        yield "The file is truncated or damaged, and was read as far as it goes."


def _without_failure(log: ParsedLog, survived: list[Episode]) -> Report:
    signs = dict.fromkeys(event.sign for event in log.events if not event.sign.where)
    # The launcher's report is only worth a note where nothing else is.
    notes = [sign.says for sign in signs if sign.name != "exit"]
    if survived:
        finding, _ = _explain_failure(log, read_context(log, survived[-1]))
        notes.insert(0, f"The job caught an out-of-memory error and went on. {finding.summary}")
    if is_unclear := any(sign.kind is MessageKind.UNCLEAR for sign in signs):
        notes.append("To find out whether memory is the cause, put `oomwise run` in front of the job.")
    if not notes and log.mentions_oom:
        notes.append("The log speaks of running out of memory, but in no error that oomwise knows. Pass all of it.")
    if not notes and log.last_exception not in (None, "ChildFailedError"):
        notes.append(f"Its last error is {log.last_exception}, with a message that oomwise does not tie to memory.")
    notes = notes or [sign.says for sign in signs]
    notes = notes or ["If the job vanished without a word, pass `dmesg -T`: the kernel logs its OOM kills there."]
    report = Report(outcome="No error in the log shows that memory ended the job.", notes=notes)
    report._job_end = JobEnd.OTHER_FAILURE
    if is_unclear:
        report.outcome, report._job_end = "The log cannot tell whether memory was the cause.", JobEnd.UNEXPLAINED
    return report
