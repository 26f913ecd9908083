"""The supervisor of `oomwise.watch()`: a small process beside a job that is already running."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from oomwise._base.errors import say
from oomwise._base.job_environment import FOLDER_VARIABLE
from oomwise.supervise.monitor import Monitor

_STOP_TIMEOUT_S = 10


class Sidecar:
    """Starts and stops the supervisor's process, from inside the job."""

    def __init__(self, folder: Path, launch_id: str, program: str) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        environment = os.environ | {FOLDER_VARIABLE: "", "PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            # A session of its own keeps Ctrl-C and the job's other signals away from it.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(folder), launch_id, program, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            say(f"warning: cannot start measuring the job's total host memory ({error.strerror}); the job continues")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._close_in_child)

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _close_in_child(self) -> None:
        """Closes the pipe in a forked child. Otherwise the sidecar would not see the job die."""
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()

    def stop(self, failed: bool) -> None:
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                self._process.communicate(b"1" if failed else b"0", timeout=_STOP_TIMEOUT_S)


def _serve(folder: str, launch_id: str, program: str, job_pid: str) -> None:
    monitor = Monitor(Path(folder), launch_id, program, None)
    monitor.start(int(job_pid))
    outcome = sys.stdin.buffer.read(1)  # empty if the job died
    monitor.finish(int(outcome) if outcome else None)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
