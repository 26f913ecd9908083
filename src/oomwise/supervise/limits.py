"""Reads the limits on the job's host memory, and how much room each leaves."""

import contextlib
import sys

import psutil

from oomwise.evidence.records import Limit
from oomwise.supervise.cgroups import Cgroup


class Limits:
    def __init__(self, host_limit_bytes: int | None, cgroup: Cgroup | None) -> None:
        self._host_limit_bytes = host_limit_bytes
        self._cgroup = cgroup

    def headrooms(self, total_bytes: int, largest: psutil.Process | None) -> dict[Limit, int]:
        """Returns the bytes left under each limit. rlimits are per process, so they are read from the largest."""
        ram = psutil.virtual_memory()
        room = {Limit("ram", ram.total): ram.available}
        if self._host_limit_bytes:
            room[Limit("host-limit", self._host_limit_bytes)] = self._host_limit_bytes - total_bytes
        if self._cgroup and self._cgroup.limit_bytes:
            used = self._cgroup.used_bytes() or total_bytes
            room[Limit("cgroup", self._cgroup.limit_bytes)] = self._cgroup.limit_bytes - used
        if largest is not None and sys.platform == "linux":
            with contextlib.suppress(psutil.Error, OSError):
                memory = largest.memory_info()
                for source, resource, used in (
                    ("address-space", psutil.RLIMIT_AS, memory.vms),
                    ("data-segment", psutil.RLIMIT_DATA, memory.data),
                ):
                    soft_limit = largest.rlimit(resource)[0]
                    if soft_limit > 0:
                        room[Limit(source, soft_limit)] = soft_limit - used
        return room


def shared_memory() -> tuple[int | None, int | None]:
    """Returns the bytes used in /dev/shm, and its capacity."""
    try:
        usage = psutil.disk_usage("/dev/shm")
    except OSError:
        return None, None
    return usage.used, usage.total


def missing_on_this_system() -> list[str]:
    """Returns what cannot be measured on this operating system."""
    if sys.platform == "linux":
        return []
    return ["memory shared between processes", "container limits", "/dev/shm", "the reason for a kill"]
