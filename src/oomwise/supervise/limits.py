"""Reads the limits on the job's host memory, and how much room each leaves."""

import contextlib
import os
import sys
import time

import psutil

from oomwise._base.sizes import MIB
from oomwise.evidence.records import Limit
from oomwise.supervise.cgroups import Cgroup
from oomwise.supervise.process_tree import shows_shared_pages

# Where Slurm enforces its limit with no cgroup, it looks every 30 s by default.
_SLURM_PATIENCE_S = 120.0


class Limits:
    def __init__(self, host_limit_bytes: int | None, cgroup: Cgroup | None) -> None:
        self._host_limit_bytes = host_limit_bytes
        self._cgroup = cgroup
        has_cgroup_limit = cgroup and cgroup.limit_bytes and cgroup.limit_bytes < psutil.virtual_memory().total
        self._slurm_bytes = None if has_cgroup_limit else _slurm_allocation_bytes()
        self._within_slurm_at = time.monotonic()

    def headrooms(self, total_bytes: int, largest: psutil.Process | None) -> dict[Limit, int]:
        """Returns the bytes left under each limit. rlimits are per process, so they are read from the largest."""
        ram = psutil.virtual_memory()
        room = {Limit("ram", ram.total): ram.available}
        if self._host_limit_bytes:
            room[Limit("host-limit", self._host_limit_bytes)] = self._host_limit_bytes - total_bytes
        if self._cgroup and self._cgroup.limit_bytes:
            used = self._cgroup.used_bytes() or total_bytes
            room[Limit("cgroup", self._cgroup.limit_bytes)] = self._cgroup.limit_bytes - used
        if slurm_bytes := self._enforced_slurm_bytes(total_bytes):
            room[Limit("slurm", slurm_bytes)] = slurm_bytes - total_bytes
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

    def _enforced_slurm_bytes(self, total_bytes: int) -> int | None:
        """Returns Slurm's allocation, until the job has lived above it for so long that it cannot be a limit."""
        if self._slurm_bytes is None or total_bytes <= self._slurm_bytes:
            self._within_slurm_at = time.monotonic()
        elif time.monotonic() - self._within_slurm_at > _SLURM_PATIENCE_S:
            self._slurm_bytes = None
        return self._slurm_bytes


def _slurm_allocation_bytes() -> int | None:
    per_node_mib, per_cpu_mib, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return (per_node_mib or per_cpu_mib * cpus) * MIB or None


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
        return [] if shows_shared_pages() else ["memory shared between processes"]
    return ["memory shared between processes", "container limits", "/dev/shm", "the reason for a kill"]
