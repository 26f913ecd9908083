"""Starts the user's command under the supervisor, and waits for it."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from oomwise._base.errors import OomwiseError
from oomwise._base.job_environment import job_variables
from oomwise.supervise.folders import new_launch_id, prepare_folder
from oomwise.supervise.signals import SignalRelay, signals_blocked

if TYPE_CHECKING:
    from oomwise.evidence.recording import Recording


@dataclass(frozen=True)
class Job:
    """A command to run. Only its `name` is recorded, since its arguments may hold secrets."""

    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def script(cls, path: str, arguments: list[str]) -> "Job":
        if not os.path.exists(path):
            way_out = f"to run the command, use `oomwise run -- {path} ...`" if shutil.which(path) else "check the path"
            raise OomwiseError(f"there is no script {path}: {way_out}")
        if os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
            raise OomwiseError(f"{path} is a folder: name the script in it")
        if path.endswith((".sh", ".bash")):
            raise OomwiseError(f"{path} is not Python: use `oomwise run -- bash {path} ...`")
        return cls(os.path.basename(path), [_python(), path, *arguments])

    @classmethod
    def module(cls, name: str, arguments: list[str]) -> "Job":
        return cls(name, [_python(), "-m", name, *arguments])

    @classmethod
    def program(cls, command: list[str]) -> "Job":
        if shutil.which(command[0]):
            return cls(_program_name(command), command)
        if command[0].endswith(".py"):
            return cls.script(command[0], command[1:])
        raise OomwiseError(f"cannot run {command[0]}: it is not on PATH, or not executable")


def _program_name(command: list[str]) -> str:
    program = os.path.basename(command[0])
    match command[1:] if program.startswith("python") else []:
        case ["-m", module, *_]:
            return module
        case [script, *_] if script.endswith(".py"):
            return os.path.basename(script)
    return program


def _python() -> str:
    """Returns our own interpreter if it has torch, and otherwise (as after `pipx install`) the one on PATH."""
    if importlib.util.find_spec("torch") is not None:
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable


def run_job(job: Job, out: Path | None, host_limit_bytes: int | None, trace: bool) -> tuple[int, "Recording"]:
    """Runs the job. Returns its exit code (128 + N for signal N) and what this launch recorded."""
    folder, launch_id = prepare_folder(out, job.name), new_launch_id()
    relay, variables = SignalRelay(), job.variables | job_variables(str(folder), launch_id, trace, host_limit_bytes)
    try:
        # Descriptors stay open for the job, as they would from a shell: `<(...)` passes files that way.
        process = subprocess.Popen(job.command, env=os.environ | variables, close_fds=False)
    except OSError as error:
        raise OomwiseError(
            f"cannot run {job.command[0]} ({error.strerror}): check that it is executable on this machine"
        ) from error
    relay.follow(process.pid)
    from oomwise.supervise.monitor import Monitor  # imported here, so that it does not delay the job's start

    monitor = Monitor(folder, launch_id, job.name, host_limit_bytes)
    with signals_blocked():
        monitor.start(process.pid, lambda: relay.was_asked_to_stop)
    status, cpu_s = _wait(process)
    relay.stop()
    exit_code = 128 - status if status < 0 else status
    return exit_code, monitor.recording(monitor.finish(exit_code, signal_name(exit_code), cpu_s))


def _wait(process: "subprocess.Popen[bytes]") -> tuple[int, float | None]:
    """Returns the job's status and CPU seconds. It reaps every other child too, as PID 1 in a container must."""
    if sys.platform == "win32":
        return process.wait(), None
    while True:
        try:
            pid, status, usage = os.wait4(-1, 0)
        except ChildProcessError:  # SIGCHLD is ignored, so the system keeps no status
            return process.wait(), None
        if pid == process.pid:
            process.returncode = os.waitstatus_to_exitcode(status)
            return process.returncode, usage.ru_utime + usage.ru_stime


def signal_name(exit_code: int) -> str | None:
    """Returns the signal behind an exit code of 128 + N, which a shell around the job reports too."""
    try:
        return signal.Signals(exit_code - 128).name
    except ValueError:
        return None
