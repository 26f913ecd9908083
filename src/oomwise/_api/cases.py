"""Reads evidence of any kind, and keeps what its pictures and comparisons need beside the verdict."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from oomwise import _progress
from oomwise.diagnose.findings import Report

# Each kind of evidence imports its own readers, so that a paste does not wait for the supervisor's.
if TYPE_CHECKING:
    from oomwise.diagnose.comparison import Run
    from oomwise.evidence.logs.log import Log
    from oomwise.evidence.recording import Recording
    from oomwise.evidence.snapshots.schema import Snapshot
    from oomwise.report.html.pictures import Pictures


class Case(NamedTuple):
    """A log has no `run` to compare, since it says nothing of the time before its error."""

    report: Report
    draw: Callable[[], "Pictures"]
    run: Callable[[], "Run"] | None = None


def open_case(path: str | None) -> Case:
    if path is None or (path != "-" and os.path.isdir(path)):
        return case_of_recording(_read_recording(path))
    from oomwise.evidence.sources import open_source

    with open_source(path) as source:
        if source.kind == "snapshot":
            from oomwise.evidence.snapshots import read_snapshot

            return _case_of_snapshot(read_snapshot(source))
        from oomwise.evidence.logs import read_log

        return _case_of_log(read_log(source))


def _read_recording(folder: str | None) -> "Recording":
    from oomwise.evidence.lineage import link_resumes
    from oomwise.evidence.reader import latest_recording, read_recording
    from oomwise.supervise.liveness import mark_running

    recording = read_recording(latest_recording() if folder is None else Path(folder))
    mark_running(recording)
    link_resumes(recording)
    return recording


def case_of_recording(recording: "Recording") -> Case:
    from oomwise._gc import collector_paused
    from oomwise.diagnose.attempts import find_attempts
    from oomwise.diagnose.verdict import diagnose_attempts

    with collector_paused():
        attempts = find_attempts(recording)
        report = diagnose_attempts(recording, attempts)

    def draw() -> "Pictures":
        from oomwise.report.html.recordings import draw_recording

        return draw_recording(attempts, report)

    def run() -> "Run":
        from oomwise.diagnose.comparison import latest_run

        return latest_run(recording, attempts, report)

    return Case(report, draw, run)


def _case_of_snapshot(snapshot: "Snapshot") -> Case:
    from oomwise.diagnose.comparison import Run
    from oomwise.diagnose.profiles import profile_snapshot
    from oomwise.diagnose.snapshots import explain_snapshot

    _progress.note("diagnosing the snapshot")
    report = explain_snapshot(snapshot)

    def draw() -> "Pictures":
        from oomwise.report.html.snapshots import draw_snapshot

        return draw_snapshot(snapshot, report)

    return Case(report, draw, lambda: Run(report, profile_snapshot(report)))


def _case_of_log(log: "Log") -> Case:
    from oomwise.diagnose.logs import explain_log

    report = explain_log(log)

    def draw() -> "Pictures":
        from oomwise.report.html.logs import draw_log

        return draw_log(log, report)

    return Case(report, draw)
