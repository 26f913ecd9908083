"""Watches a running job from outside: samples its memory, forecasts its growth, and records how it ended."""

import contextlib
import os
import threading
import time
from pathlib import Path

import psutil

from oomwise._base.errors import say
from oomwise.evidence.forecasts import publish_forecast, withdraw_forecast
from oomwise.evidence.reader import RecordingReader
from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import FORMAT, HolderSearch, Launch, LaunchEnd
from oomwise.evidence.resumes import link_resumes
from oomwise.evidence.writer import RecordWriter, node_name, write_failure_marker
from oomwise.supervise.cgroups import find_cgroup
from oomwise.supervise.kill_reasons import KillDetector
from oomwise.supervise.limits import Limits, missing_on_this_system
from oomwise.supervise.process_tree import ProcessTree
from oomwise.supervise.sampler import Sampler

_FORECAST_GAPS_S = (0.2, 30.0)


class Monitor:
    def __init__(self, folder: Path, launch_id: str, program: str, host_limit_bytes: int | None) -> None:
        self._launch_id = launch_id
        self._folder = str(folder)
        self._program = program
        self._host_limit_bytes = host_limit_bytes
        self._writer = RecordWriter(str(folder), launch_id, "supervisor")
        self._reader = RecordingReader(folder, launch_id)
        cgroup = find_cgroup()
        self._limits = Limits(host_limit_bytes, cgroup)
        self._kill_detector = KillDetector(cgroup)
        self._sampler: Sampler | None = None
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._searches_diagnosed = 0
        self._has_warned = False

    def start(self, job_pid: int) -> None:
        """Starts sampling and forecasting, on separate threads so that a diagnosis never delays `--host-limit`."""
        self._threads = [
            threading.Thread(target=self._sample, args=(job_pid,), daemon=True),
            threading.Thread(target=self._forecast, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def _sample(self, job_pid: int) -> None:
        try:
            self._write_header(job_pid)
            self._sampler = Sampler(ProcessTree(job_pid), self._limits, self._host_limit_bytes, self._writer.write)
            while not self._stopping.is_set():
                self._sampler.tick()
                self._stopping.wait(self._sampler.interval_s)
        except psutil.NoSuchProcess:
            pass  # the job ended before the first sample
        except Exception as error:
            unlimited = " without its --host-limit" if self._host_limit_bytes else ""
            say(f"warning: stopped sampling the job's processes ({error!r}); the job continues{unlimited}")

    def _forecast(self) -> None:
        began, (shortest_s, longest_s) = time.monotonic(), _FORECAST_GAPS_S
        while not self._stopping.wait(min(max((time.monotonic() - began) / 100, shortest_s), longest_s)):
            if not self._update_forecast():
                return

    def _write_header(self, job_pid: int) -> None:
        header = Launch(FORMAT, self._launch_id, round(time.time(), 3), node_name(), self._program, job_pid)
        header.missing = missing_on_this_system()
        header.limits = list(self._limits.headrooms(0, psutil.Process()))
        with contextlib.suppress(psutil.Error):
            header.pid_started = psutil.Process(job_pid).create_time()
        self._writer.write(header)

    def _update_forecast(self) -> bool:
        """Publishes the latest forecast, and warns of the first one. Returns whether to continue."""
        from oomwise.diagnose.verdicts.recording import explain_recording  # slow, so loaded while the job runs

        try:
            launch = self._reader.refresh().launches.get(self._launch_id)
            searches = sum(len(process.all(HolderSearch)) for process in launch.processes) if launch else 0
            if launch is None or searches == self._searches_diagnosed:
                return True
            self._searches_diagnosed, launch.running = searches, True
            findings = explain_recording(self._reader.recording).findings
        except OSError:
            return True
        except Exception as error:
            say(f"warning: stopped forecasting memory growth ({error!r}); the job continues")
            return False
        forecast = next((finding.forecast for finding in findings if finding.forecast), None)
        if forecast is None or forecast.bytes_per_step is None:
            withdraw_forecast(self._folder, self._launch_id)
        else:
            publish_forecast(self._folder, self._launch_id, forecast.bytes_per_step, forecast.limit_step)
        if forecast is not None and not self._has_warned:
            self._has_warned = True
            say(f"warning: {forecast.text}")
        return True

    def finish(self, exit_code: int | None, signal_name: str | None = None, cpu_s: float | None = None) -> LaunchEnd:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        withdraw_forecast(self._folder, self._launch_id)
        sampler = self._sampler
        ending = LaunchEnd(round(time.time(), 3), exit_code, signal_name)
        if sampler is not None:
            sampler.flush()
            ending.peak = sampler.peak_bytes or None
        if exit_code != 0 and sampler is not None and sampler.killed:
            ending.killer = "host-limit"
        elif (lost_a_rank := self._has_killed_rank()) or exit_code != 0:
            fatal_signal = signal_name or ("SIGKILL" if lost_a_rank else None)
            ending.killer = self._kill_detector.identify(fatal_signal, sampler.seen_pids if sampler else (), cpu_s)
        self._writer.write(ending)
        self._writer.close()
        return ending

    def _has_killed_rank(self) -> bool:
        with contextlib.suppress(OSError):
            self._reader.refresh()
        launch = self._reader.recording.launches.get(self._launch_id)
        return launch is not None and bool(launch.killed_ranks())

    def recording(self, ending: LaunchEnd) -> Recording:
        """Returns this launch's recording, including its ending even if that could not be written."""
        with contextlib.suppress(OSError):
            self._reader.refresh()
        launch = self._reader.recording.launches.setdefault(self._launch_id, LaunchLog())
        launch.running, launch.cut_short = False, take_write_failure(self._launch_id) or self._writer.failed
        if launch.last(LaunchEnd) is None:
            launch.add(ending)
        link_resumes(self._reader.recording, is_whole_folder=False)
        return self._reader.recording


def take_write_failure(launch_id: str) -> bool:
    """Returns whether some process of a finished launch failed to write, and removes the marker file."""
    try:
        os.remove(write_failure_marker(launch_id))
    except OSError:
        return False
    return True
