"""Speaks up while the job runs: of memory that grows, of a limit that is near, and of a run that died in silence."""

import contextlib
import time
from pathlib import Path

from oomwise._base.errors import OomwiseError, say
from oomwise.diagnose.findings import Report
from oomwise.diagnose.verdicts.recording import explain_recording
from oomwise.evidence.forecasts import publish_forecast, withdraw_forecast
from oomwise.evidence.reader import RecordingReader
from oomwise.evidence.records import HolderSearch, Sample
from oomwise.supervise.dead_runs import SILENCE_S, find_dead_run
from oomwise.supervise.limit_warning import LimitWarning, show_during_job
from oomwise.supervise.liveness import HEARTBEAT_S
from oomwise.supervise.requests import WorkerRequests


class Adviser:
    def __init__(self, reader: RecordingReader, launch_id: str, own_file: Path, program: str) -> None:
        self._reader = reader
        self._launch_id = launch_id
        self._own_file = own_file
        self._program = program
        self._limit_warning = LimitWarning(own_file.parent)
        self._worker_requests = WorkerRequests()
        self._report = Report()
        self._searches_diagnosed = 0
        self._has_forecast = False
        # A run on another node may have died so lately that it still looks like a peer.
        self._look_again_at: float | None = time.monotonic() + SILENCE_S + 2 * HEARTBEAT_S

    def report_dead_run(self) -> None:
        with contextlib.suppress(OSError, OomwiseError):
            if recording := find_dead_run(self._own_file, self._program):
                self._look_again_at = None
                lead_in = "an earlier run of this job died before it could print its verdict, which is:"
                show_during_job(lead_in, explain_recording(recording), recording.folder)

    def update(self, near_limit: Sample | None) -> None:
        """Diagnoses the job if there is something new to see. `near_limit` is its last sample, if the limit is near."""
        if self._look_again_at is not None and time.monotonic() > self._look_again_at:
            self._look_again_at = None
            self.report_dead_run()
        with contextlib.suppress(OSError):
            if (launch := self._reader.refresh().launches.get(self._launch_id)) is None:
                return
            self._worker_requests.update(launch)
            searches = sum(len(process.all(HolderSearch)) for process in launch.processes)
            is_verdict_due = near_limit is not None and (
                self._limit_warning.warn(near_limit, launch) or self._limit_warning.has_news(self._report)
            )
            if is_verdict_due or searches != self._searches_diagnosed:
                self._searches_diagnosed, launch.running = searches, True
                self._report = explain_recording(self._reader.recording)
                self._forecast()
                if near_limit is not None:
                    self._limit_warning.show(self._report)

    def _forecast(self) -> None:
        """Publishes the latest forecast, and warns of the first one."""
        folder = str(self._own_file.parent)
        forecast = next((finding.forecast for finding in self._report.findings if finding.forecast), None)
        if forecast is None or forecast.bytes_per_step is None:
            withdraw_forecast(folder, self._launch_id)
        else:
            publish_forecast(folder, self._launch_id, forecast.bytes_per_step, forecast.limit_step)
        if forecast is not None and not self._has_forecast:
            self._has_forecast = True
            say(f"warning: {forecast.text}")
