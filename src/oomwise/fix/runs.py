"""Runs the job once, as it is or with edits, and gathers its verdict and its results."""

import json
from dataclasses import dataclass
from pathlib import Path

import psutil

from oomwise._base.devices import HOST
from oomwise._base.job_environment import CHECK_DEVICES_VARIABLE, FINGERPRINT_VARIABLE, SIMULATE_VARIABLE, job_variables
from oomwise._base.sizes import GIB
from oomwise.diagnose.findings import Finding, Report
from oomwise.diagnose.registry import cause_of
from oomwise.diagnose.verdicts.recording import explain_recording
from oomwise.evidence.fingerprints import FingerprintPlan, StepResult, read_fingerprints
from oomwise.evidence.reader import RecordingReader
from oomwise.evidence.writer import SUFFIX
from oomwise.fix.output import last_error, printed_results
from oomwise.source.project import Project
from oomwise.supervise.folders import new_launch_id
from oomwise.supervise.job import Job, signal_name
from oomwise.supervise.monitor import Monitor
from oomwise.supervise.trial_run import original_paths, scratch_folder, trial_run

_UNCAPPED_BYTES = 1024 * GIB
# Without its cap, a simulated GPU that leaks would fill the machine.
_UNCAPPED_SHARE_OF_RAM = 0.8


@dataclass
class Run:
    """`error` is the last line of a job that failed for another reason than memory. It `was_cut` by `--steps`."""

    report: Report
    steps: dict[int, list[StepResult]]
    output: list[str]
    host_peak_bytes: int | None = None
    error: str | None = None
    was_cut: bool = False

    @property
    def died(self) -> bool:
        return self.report.out_of_memory

    @property
    def has_ended_well(self) -> bool:
        return not self.died and self.error is None

    @property
    def progress(self) -> int:
        """Rises with each backward pass and each step."""
        return sum(len(step.losses) + 1 for steps in self.steps.values() for step in steps)

    def peak_bytes(self, finding: Finding) -> int | None:
        """Returns the peak of the memory that the finding is about."""
        is_on_host = finding.where in ("host", "shm")
        is_reserved = is_on_host or cause_of(finding).shown_at == "segments"
        devices = [one for name, one in self.report.devices.items() if (name == HOST) == is_on_host]
        peaks = [one["peak_reserved"] if is_reserved else one["peak_allocated"] for one in devices]
        return max(filter(None, [*peaks, self.host_peak_bytes if is_on_host else None]), default=None)


@dataclass(frozen=True)
class Runner:
    job: Job
    host_limit_bytes: int | None
    last_step: int | None

    @property
    def is_simulated(self) -> bool:
        return SIMULATE_VARIABLE in self.job.variables

    def run(self, project: Project, is_capped: bool = True) -> Run:
        limit_bytes, launch_id = self.host_limit_bytes, new_launch_id()
        with scratch_folder() as folder:
            plan = FingerprintPlan(str(folder), self.last_step)
            variables = self.job.variables | job_variables(str(folder), launch_id, False, limit_bytes)
            variables |= {FINGERPRINT_VARIABLE: json.dumps(plan), "PYTHONHASHSEED": "0"}
            variables["COLUMNS"] = "1000"  # a progress bar that wraps would look like results
            if any(
                new.text.count("cpu") > project.originals[path].text.count("cpu")
                for path, new in project.edited.items()
            ):
                variables[CHECK_DEVICES_VARIABLE] = "1"
            if not is_capped:
                variables[SIMULATE_VARIABLE] = str(_UNCAPPED_BYTES)
                limit_bytes = limit_bytes or int(_UNCAPPED_SHARE_OF_RAM * psutil.virtual_memory().available)
            monitor = Monitor(folder, launch_id, self.job.name, limit_bytes)
            replaced = {path: file.data for path, file in project.edited.items()}
            with (
                open(folder / "stdout", "wb") as stdout,
                open(folder / "stderr", "wb") as stderr,
                trial_run(
                    self.job.command, variables, stdout=stdout, stderr=stderr, kept=[folder], replaced=replaced
                ) as job,
            ):
                monitor.start(job.pid, advises=False)
                status = int(job.wait() or 0)
                exit_code = 128 - status if status < 0 else status
                ending = monitor.finish(exit_code, signal_name(exit_code))
            return _gather(folder, launch_id, exit_code, ending.peak)


def _gather(folder: Path, launch_id: str, exit_code: int, host_peak_bytes: int | None) -> Run:
    for file in folder.glob(f"*{SUFFIX}"):
        file.write_text(original_paths(file.read_text()))
    recording = RecordingReader(folder, launch_id).refresh()
    for launch in recording.launches.values():
        launch.running = False
    report, (steps, was_cut) = explain_recording(recording), read_fingerprints(folder)
    stdout, stderr = (
        original_paths((folder / name).read_bytes().decode(errors="replace")) for name in ("stdout", "stderr")
    )
    has_failed = exit_code != 0 and not report.out_of_memory and not was_cut
    error = (last_error(stderr) or f"exit code {exit_code}") if has_failed else None
    return Run(report, steps, printed_results(stdout, stderr), host_peak_bytes, error, was_cut)
