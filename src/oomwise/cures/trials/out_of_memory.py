"""`oomwise.TrialOutOfMemory`, and its diagnosis from what the trial recorded and what the parent saw."""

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


class TrialMonitor:
    """Samples a trial's host memory from the parent, since a process that is killed cannot report it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._last_sample: Sample | None = None
        self._peak_bytes = 0

    def sample(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            if rss_bytes := psutil.Process(pid).memory_info().rss:
                process = ProcessMemory(pid, rss_bytes, None, None)
                self._last_sample = Sample(time.time(), rss_bytes, processes=[process])
                self._peak_bytes = max(self._peak_bytes, rss_bytes)

    def explain_oom(self, error: BaseException) -> TrialOutOfMemory:
        first_line = str(error).partition("\n")[0]
        return self._explain("the trial ran out of memory", LaunchEnd(time.time(), exit_code=1), f": {first_line}")

    def explain_kill(self, signal_name: str, killer: str | None) -> TrialOutOfMemory:
        size = f" at {format_size(self._last_sample.total)} of host memory" if self._last_sample else ""
        if killer == "kernel-oom":
            by = "the kernel's OOM killer"
        elif killer == "probable-kernel-oom" and signal_name == "SIGKILL":
            by = "SIGKILL, probably from the kernel's OOM killer" + ("," if size else "")
        else:
            by = signal_name
        ending = LaunchEnd(time.time(), signal=signal_name, killer=killer)
        return self._explain(f"the trial was killed by {by}{size}", ending)

    def _explain(self, headline: str, ending: LaunchEnd, detail: str = "") -> TrialOutOfMemory:
        """Diagnoses the trial's recording. The headline is followed by the root cause, or without one by `detail`."""
        # Imported here, so that a search in which no trial fails does not pay for them.
        from oomwise.diagnose.verdicts.recording import explain_recording
        from oomwise.evidence.reader import RecordingReader
        from oomwise.evidence.recording import LaunchLog

        recording = RecordingReader(Path(self._folder)).refresh()
        launch = recording.launches.setdefault(LAUNCH_ID, LaunchLog())
        launch.header = Launch(FORMAT, LAUNCH_ID, ending.time, "", "The trial", 0)
        ending.peak = self._peak_bytes or None
        for record in filter(None, (self._last_sample, ending)):
            launch.add(record)
        report = explain_recording(recording)
        if report.findings:
            first = report.findings[0]
            detail = f"; {first.cause}{f' at {first.location}' if first.location else ''}: {first.summary}"
        error = TrialOutOfMemory(headline + detail)
        error.report = report
        return error
