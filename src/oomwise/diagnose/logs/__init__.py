"""The verdict on a log: what its last failure's figures support, then what the rest of it suggests."""

import dataclasses
from collections.abc import Iterator

from oomwise._base.oom_messages import MessageKind
from oomwise.diagnose.findings import Finding, Report
from oomwise.diagnose.logs.episodes import Episode, find_episodes
from oomwise.diagnose.logs.failure import diagnose_failure, figures_of
from oomwise.diagnose.logs.failure_context import read_context
from oomwise.diagnose.logs.hints import find_hints
from oomwise.evidence.logs.parsed_log import ParsedLog

_PLACES = {"host": "host memory", "shm": "shared memory"}


def explain_log(log: ParsedLog) -> Report:
    episodes = find_episodes(log)
    fatal = next((episode for episode in reversed(episodes) if not episode.was_survived), None)
    if fatal is None:
        return _without_failure(log, episodes)
    scene = read_context(log, fatal)
    failure = diagnose_failure(fatal, scene, log.is_whole)
    figures = figures_of(fatal.root).to_dict()
    place = _PLACES.get(failure.where, "the GPU")
    if (index := fatal.root.details.device_index) is not None:
        place = f"GPU {index}"
    findings = [failure, *_other_failures(log, fatal), *find_hints(scene, failure)]
    if fatal.root.details.is_simulated:
        place = "a simulated GPU"
        findings = [dataclasses.replace(one, where="simulated") if one.where == "cuda" else one for one in findings]
    return Report(
        out_of_memory=True,
        outcome=f"The log shows a failure {'on' if 'GPU' in place else 'in'} {place}.",
        findings=findings,
        notes=list(_remarks(log, episodes, fatal)),
        figures=figures if any(size is not None for size in figures.values()) else None,
    )


def _other_failures(log: ParsedLog, episode: Episode) -> Iterator[Finding]:
    """Memory of another kind that also ran out."""
    seen = {episode.root.sign.where} | ({"cuda"} if episode.root.sign.where == "hip" else set())
    for event in episode.events:
        if (
            event.sign.where not in seen
            and not event.is_handled
            and event.sign.kind in (MessageKind.ALLOCATOR, MessageKind.KILLED)
        ):
            seen.add(event.sign.where)
            other = dataclasses.replace(episode, root=event)
            yield diagnose_failure(other, read_context(log, other), log.is_whole)


def _remarks(log: ParsedLog, episodes: list[Episode], fatal: Episode) -> Iterator[str]:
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
        finding = diagnose_failure(survived[-1], read_context(log, survived[-1]), log.is_whole)
        notes.insert(0, f"The job caught an out-of-memory error and went on. {finding.summary}")
    if is_unclear := any(sign.kind is MessageKind.UNCLEAR for sign in signs):
        notes.append("To find out whether memory is the cause, put `oomwise run` in front of the job.")
    if not notes and log.mentions_oom:
        notes.append("The log speaks of running out of memory, but in no error that oomwise knows. Pass all of it.")
    if not notes and log.last_exception not in (None, "ChildFailedError"):
        notes.append(f"Its last error is {log.last_exception}, with a message that oomwise does not tie to memory.")
    notes = notes or [sign.says for sign in signs]
    notes = notes or ["If the job vanished without a word, pass `dmesg -T`: the kernel logs its OOM kills there."]
    outcome = (
        "The log cannot tell why the job failed."
        if is_unclear
        else "No error in the log shows that memory ended the job."
    )
    return Report(outcome=outcome, notes=notes)
