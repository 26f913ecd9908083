"""The verdict on several logs: that on the most telling one, and what the others show."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from oomwise._base.errors import OomwiseError
from oomwise._base.wording import count
from oomwise.diagnose.findings import JobEnd, Report
from oomwise.diagnose.verdicts.log import explain_log
from oomwise.evidence.logs import JobLog
from oomwise.evidence.logs.parsed_log import ParsedLog

_MOST_NAMES = 3
_CONFIDENCES = ("possible", "likely", "measured")


class _Verdict(NamedTuple):
    names: list[str]
    report: Report


def _weight(log: ParsedLog, report: Report) -> tuple[int, ...]:
    """One rank's OOM leaves vaguer errors in the logs of the others, and a kill leaves a surer one in the kernel's."""
    if report.findings:
        figures = report.figures or {}
        return 1, _CONFIDENCES.index(report.findings[0].confidence), figures.get("allocated") is not None
    return 0, report._job_end is JobEnd.UNEXPLAINED, bool(log.events), log.last_exception is not None


def explain_logs(jobs: Iterable[JobLog]) -> tuple[ParsedLog, Report]:
    """Returns the log that the verdict is on, and the verdict. Of equally telling logs, the newest is taken."""
    verdicts, skipped = [], []
    best: tuple[tuple[float, ...], ParsedLog, _Verdict] | None = None
    for job in jobs:
        skipped += job.skipped
        if job.log is not None:
            verdicts.append(verdict := _Verdict(job.names, explain_log(job.log)))
            weight = (*_weight(job.log, verdict.report), job.modified_s)
            if best is None or weight > best[0]:
                best = weight, job.log, verdict
    if best is None:
        raise skipped[0] if skipped else OomwiseError("the logs are all empty: pass the job's standard error too")
    _, log, chosen = best
    report, names = chosen.report, [name for verdict in verdicts for name in verdict.names]
    if report.findings:
        report.outcome += f" The verdict is on {_list(chosen.names)}."
        report.notes += _describe_others([verdict for verdict in verdicts if verdict is not chosen])
    else:
        report.outcome += f" It read {_list(names)}."
        if len(verdicts) > 1 and (log.events or log.last_exception or log.doubtful_exception):
            report.notes = [f"{_list(chosen.names)}: {note}" for note in report.notes]
    report.notes += [f"Not read: {error}." for error in skipped[:_MOST_NAMES]]
    if len(skipped) > _MOST_NAMES:
        report.notes.append(f"Not read: {count(len(skipped) - _MOST_NAMES, 'more file')}.")
    return log, report


def _describe_others(verdicts: list[_Verdict]) -> Iterator[str]:
    names_by_cause: dict[str | None, list[str]] = {}
    for names, report in verdicts:
        names_by_cause.setdefault(report.findings[0].cause if report.findings else None, []).extend(names)
    quiet = names_by_cause.pop(None, None)
    for cause, names in names_by_cause.items():
        yield f"There is also a memory failure ({cause}) in {_list(names)}. Pass a log alone for its own verdict."
    if quiet:
        yield f"No memory error ended the job in {_list(quiet)}."


def _list(names: list[str]) -> str:
    shown = (
        names if len(names) <= _MOST_NAMES else [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1:,} more"]
    )
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
