"""Finds out why a job was killed, from the kernel's log, its OOM counters and the job's time limits."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Collection
from pathlib import Path

from oomwise.supervise.cgroups import Cgroup, read_counters

_KERNEL_VICTIM = re.compile(rb"Killed process (\d+)")
# Slurm signals a job around its end time, or a little earlier if asked to. A job that lives well past it was extended.
_TIME_LIMIT_WINDOW_S = (-60, 600)


class KillDetector:
    """Create it before the job starts, since only a change in the kernel's counters shows a kill."""

    def __init__(self, cgroup: Cgroup | None, root: Path = Path("/")) -> None:
        self._cgroup = cgroup
        self._root = root
        self._cgroup_kills = cgroup.oom_kills() if cgroup else None
        self._machine_kills = self._count_machine_kills()
        self._kernel_log: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._kernel_log = os.open(root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._kernel_log, 0, os.SEEK_END)

    def __enter__(self) -> "KillDetector":
        return self

    def __exit__(self, *_: object) -> None:
        if self._kernel_log is not None:
            os.close(self._kernel_log)

    def identify(self, signal_name: str | None, job_pids: Collection[int], cpu_s: float | None) -> str | None:
        """Returns `kernel-oom`, `probable-kernel-oom`, `time-limit`, `cpu-limit`, `other`, or None if unknown."""
        cgroup_kills = self._cgroup.oom_kills() if self._cgroup else None
        if self._kernel_victims() & set(job_pids):
            return "kernel-oom"
        if signal_name == "SIGXCPU" or (signal_name == "SIGKILL" and _used_up_cpu_limit(cpu_s)):
            return "cpu-limit"
        has_counter = cgroup_kills is not None and self._cgroup_kills is not None
        has_cgroup_kill = has_counter and cgroup_kills != self._cgroup_kills
        if has_cgroup_kill and signal_name == "SIGKILL":
            return "kernel-oom"
        if signal_name in ("SIGTERM", "SIGKILL") and _slurm_time_is_up():
            return "time-limit"
        if has_cgroup_kill:  # the victim was a worker of the job, or another process in its cgroup
            return "probable-kernel-oom"
        if has_counter:
            return "other" if signal_name == "SIGKILL" else None
        machine_kills = self._count_machine_kills()
        if signal_name != "SIGKILL" or machine_kills is None or self._machine_kills is None:
            return None
        return "probable-kernel-oom" if machine_kills > self._machine_kills else "other"

    def _count_machine_kills(self) -> int | None:
        return read_counters(self._root / "proc/vmstat").get("oom_kill")

    def _kernel_victims(self) -> set[int]:
        victims: set[int] = set()
        while self._kernel_log is not None:
            try:
                entry = os.read(self._kernel_log, 8192)
            except BrokenPipeError:  # older entries were overwritten, and the next read goes on from there
                continue
            except OSError:
                break
            if not entry:
                break
            victims.update(map(int, _KERNEL_VICTIM.findall(entry)))
        return victims


def _slurm_time_is_up() -> bool:
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    earliest_s, latest_s = _TIME_LIMIT_WINDOW_S
    return end.isdecimal() and earliest_s <= time.time() - int(end) <= latest_s


def _used_up_cpu_limit(cpu_s: float | None) -> bool:
    if cpu_s is None or sys.platform == "win32":
        return False
    import resource

    hard_limit_s = resource.getrlimit(resource.RLIMIT_CPU)[1]
    return hard_limit_s != resource.RLIM_INFINITY and cpu_s >= 0.95 * hard_limit_s
