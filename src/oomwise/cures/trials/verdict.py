"""Diagnoses a trial that ran out of memory or was killed, from what its probe recorded."""

import contextlib
import time
from pathlib import Path

import psutil

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import format_size
from oomwise.cures.trials.child import LAUNCH_ID
from oomwise.diagnose.findings import Report
from oomwise.evidence.records import FORMAT, Launch, LaunchEnd, ProcessMemory, Sample


class TrialOutOfMemory(OomwiseError):
    """An isolated call ran out of memory or was killed. `report` is its diagnosis."""

    report = Report()


class Witness:
    """A kill leaves no last word, so the parent keeps an eye on the trial's memory."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._sample: Sample | None = None
        self._peak_bytes = 0

    def look_at(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            if resident_bytes := psutil.Process(pid).memory_info().rss:
                self._sample = Sample(
                    time.time(), resident_bytes, processes=[ProcessMemory(pid, resident_bytes, None, None)]
                )
                self._peak_bytes = max(self._peak_bytes, resident_bytes)

    def out_of_memory(self, message: str) -> TrialOutOfMemory:
        report = self._diagnose(LaunchEnd(time.time(), exit_code=1))
        if not report.findings:
            return _failure(f"the trial ran out of memory: {message}", report)
        return _failure("the trial ran out of memory", report)

    def killed(self, signal_name: str, killer: str | None) -> TrialOutOfMemory:
        report = self._diagnose(LaunchEnd(time.time(), signal=signal_name, killer=killer))
        size = f" at {format_size(self._sample.total)} of host memory" if self._sample else ""
        if killer == "kernel-oom":
            by = "the kernel's OOM killer"
        elif killer == "probable-kernel-oom" and signal_name == "SIGKILL":
            by = "SIGKILL, probably from the kernel's OOM killer" + ("," if size else "")
        else:
            by = signal_name
        return _failure(f"the trial was killed by {by}{size}", report)

    def _diagnose(self, ending: LaunchEnd) -> Report:
        from oomwise.diagnose.recording.explain import explain_recording
        from oomwise.evidence.reader import RecordingReader
        from oomwise.evidence.recording import LaunchLog

        recording = RecordingReader(Path(self._folder)).refresh()
        launch = recording.launches.setdefault(LAUNCH_ID, LaunchLog())
        launch.header = Launch(FORMAT, LAUNCH_ID, ending.time, "", "The trial", 0)
        ending.peak = self._peak_bytes or None
        for record in filter(None, (self._sample, ending)):
            launch.add(record)
        return explain_recording(recording)


def _failure(message: str, report: Report) -> TrialOutOfMemory:
    if report.findings:
        first = report.findings[0]
        message += f"; {first.cause}{f' at {first.location}' if first.location else ''}: {first.summary}"
    failure = TrialOutOfMemory(message)
    failure.report = report
    return failure
