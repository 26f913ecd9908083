"""Reads this process's host memory: what malloc has handed out, and what is resident."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import time
from collections.abc import Callable

import torch

from oomwise._base.fault_barrier import reraise_if_from_job
from oomwise._base.sizes import KIB
from oomwise.evidence.records import Level
from oomwise.probe.accelerators import spilled

if sys.platform != "win32":
    import resource

_SHMEM_REFRESH_S = 0.1
_NOTICEABLE_PAGES = KIB * KIB // mmap.PAGESIZE
# Freeing a block of 128 KiB or more would move malloc's thresholds, and change the job's heap.
_TEST_BLOCK_BYTES = 32 * KIB


class _Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


@functools.cache
def _mallinfo() -> Callable[[], _Mallinfo] | None:
    """Returns glibc's `mallinfo2`, or None if it is missing or jemalloc or tcmalloc has replaced malloc."""
    if sys.platform != "linux":
        return None
    libc = ctypes.PyDLL(None)
    if not hasattr(libc, "mallinfo2"):
        return None
    read: Callable[[], _Mallinfo] = libc.mallinfo2
    libc.mallinfo2.restype = _Mallinfo
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    before = read()
    block = libc.malloc(_TEST_BLOCK_BYTES)
    after = read()
    libc.free(block)
    return read if (after.uordblks, after.hblkhd) != (before.uordblks, before.hblkhd) else None


@functools.cache
def _statm(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.open("/proc/self/statm", os.O_RDONLY)
    return None


def _status_bytes(label: bytes) -> int:
    try:
        with open("/proc/self/status", "rb", buffering=0) as status:
            return int(status.read().partition(label)[2].split(None, 1)[0]) * KIB
    except (OSError, IndexError) as error:
        reraise_if_from_job(error)
        return 0


def pinned_bytes() -> int | None:
    """Returns the page-locked memory: what mlock has, plus torch's pinned pool, which the kernel does not count."""
    can_ask = (
        torch.version.cuda is not None and torch.cuda.is_initialized() and hasattr(torch.cuda, "host_memory_stats")
    )
    stats = torch.cuda.host_memory_stats() if can_ask else {}
    by_torch = max(stats.get("reserved_bytes.current", 0), stats.get("allocated_bytes.current", 0))
    return _status_bytes(b"VmLck:") + by_torch or None


def _high_water_bytes() -> int:
    if sys.platform == "win32":
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)


def tightest_rlimit_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


class HostMemory:
    def __init__(self) -> None:
        self._mallinfo = _mallinfo()
        self._statm = _statm(os.getpid())
        self._high_water = _high_water_bytes()
        self._file_backed = 0
        self._resident_pages = self._faults = 0
        self._shmem = 0
        self._shmem_due = 0.0
        self.heap_free_bytes: int | None = None
        self.anonymous_bytes: int | None = None
        self.heap_reading_s = 0.0

    def has_grown(self) -> bool:
        """Returns whether memory has grown since the last reading, or True where that is not cheap to tell."""
        if self._statm is None or sys.platform == "win32":
            return True
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if usage.ru_minflt == self._faults:  # memory grows only by page faults
            return False
        try:
            resident_pages = int(os.pread(self._statm, 128, 0).split(None, 2)[1])
        except (OSError, ValueError, IndexError) as error:
            reraise_if_from_job(error)
            return True
        self._resident_pages = min(self._resident_pages, resident_pages)
        if resident_pages > self._resident_pages + _NOTICEABLE_PAGES or usage.ru_maxrss * KIB > self._high_water:
            return True
        self._faults = usage.ru_minflt
        return False

    def read(self, with_heap: bool) -> tuple[Level, Level]:
        """Returns the level now, and the highest known since the last reading."""
        now = time.perf_counter()
        allocated = None
        if with_heap and self._mallinfo is not None:
            heap = self._mallinfo()  # walks the free lists: microseconds, or milliseconds on a fragmented heap
            self.heap_reading_s += time.perf_counter() - now
            allocated, self.heap_free_bytes = heap.uordblks + heap.hblkhd, heap.fordblks
        if now >= self._shmem_due:
            self._shmem, self._shmem_due = _status_bytes(b"RssShmem:"), now + _SHMEM_REFRESH_S
        file_backed_before = self._file_backed
        resident = self._resident_bytes()
        level = Level(allocated and allocated + self._shmem, resident and max(0, resident - spilled.bytes))
        high_water = _high_water_bytes()
        if high_water <= self._high_water or level.reserved is None:
            return level, level
        self._high_water = high_water
        peak = high_water - max(self._file_backed, file_backed_before) - spilled.most_bytes
        return level, Level(level.allocated, max(level.reserved, peak))

    def _resident_bytes(self) -> int | None:
        """Returns resident memory, less file-backed pages where they can be told apart: the kernel can drop those."""
        if self._statm is None or sys.platform == "win32":
            return _portable_resident_bytes()
        try:
            _, resident_pages, shared_pages, _ = os.pread(self._statm, 128, 0).split(None, 3)
            self._resident_pages = int(resident_pages)
            resident, shared = self._resident_pages * mmap.PAGESIZE, int(shared_pages) * mmap.PAGESIZE
        except (OSError, ValueError) as error:  # the job has closed our descriptor
            reraise_if_from_job(error)
            _statm.cache_clear()
            self._statm = _statm(os.getpid())
            return None
        self.anonymous_bytes, self._file_backed = resident - shared, max(0, shared - self._shmem)
        return resident - self._file_backed


def _portable_resident_bytes() -> int | None:
    try:
        import psutil
    except ImportError:
        return None
    return int(psutil.Process().memory_info().rss)
