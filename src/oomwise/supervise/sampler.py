"""Samples the job's processes at a bounded cost in CPU time and disk space, and enforces `--host-limit`."""

import time
from collections.abc import Callable

from oomwise.diagnose.recording.kills import is_about_to_fill, is_near_kill, used_share
from oomwise.evidence.records import GpuUse, ProcessMemory, Sample
from oomwise.supervise.gpus import GpuWatcher
from oomwise.supervise.limits import Limits, shared_memory
from oomwise.supervise.process_tree import ProcessTree
from oomwise.supervise.requests import LimitRequests

_POLL_S = 0.1
_POLL_WITH_LIMIT_S = 0.02
_DISCOVERY_S = 0.2
_EXACT_S = 0.25
_EXACT_ONE_PROCESS_S = 2.0
_GPU_S = 2.0
_NEW_PEAK_RATIO = 1.02
_SHM_FULL_SHARE = 0.8
# Near the limit, a sample is written each time that the room left falls to this share.
_LESS_ROOM_SHARE = 0.75


class _CpuBudget:
    """Limits a recurring task to a share of one core. The starting credit lets a short run be sampled densely."""

    def __init__(self, share: float, credit_s: float = 0.0) -> None:
        self._share = share
        self._credit_period_s = credit_s / share
        self._paid_until = 0.0
        self._last_run = float("-inf")
        self._began_cpu_s = 0.0

    def is_due(self, gap_s: float) -> bool:
        now = time.monotonic()
        return now - self._last_run >= gap_s and now >= self._paid_until - self._credit_period_s

    def __enter__(self) -> None:
        self._began_cpu_s = time.thread_time()

    def __exit__(self, *_: object) -> None:
        self._last_run = time.monotonic()
        cost_s = time.thread_time() - self._began_cpu_s
        self._paid_until = max(self._paid_until, self._last_run) + cost_s / self._share


class Sampler:
    def __init__(
        self, tree: ProcessTree, limits: Limits, host_limit_bytes: int | None, write: Callable[[object], None]
    ) -> None:
        self._tree = tree
        self._limits = limits
        self._host_limit_bytes = host_limit_bytes
        self._write = write
        self._gpus = GpuWatcher()
        self._requests = LimitRequests()
        self._gpu_uses: list[GpuUse] = []
        self._polling, self._discovery, self._gpu_reading = _CpuBudget(0.01), _CpuBudget(0.002, 0.3), _CpuBudget(0.005)
        self._measuring = _CpuBudget(0.02, credit_s=1.5)
        self._began = self._written_at = time.monotonic()
        self._written_peak = 0
        self._written_shm_peak = 0
        self._written_neighbours_peak = 0
        self._unwritten: Sample | None = None
        # The first sample and the last two, of those written and of all.
        self._written: list[Sample] = []
        self._read: list[Sample] = []
        self.interval_s = _POLL_WITH_LIMIT_S if host_limit_bytes else _POLL_S
        self.peak_bytes = 0
        self.seen_pids: set[int] = set()
        self.killed = False
        # The latest sample, if the limit is near.
        self.near_limit: Sample | None = None

    def tick(self) -> None:
        if self.killed:
            return
        if self._discovery.is_due(_DISCOVERY_S):
            with self._discovery:
                self._tree.discover()
            self.seen_pids.update(self._tree.pids)
        if not self._polling.is_due(0):
            return
        with self._polling:
            total = self._tree.estimate()
        processes: list[ProcessMemory] = []
        # An estimate never kills the job: an exact measurement must confirm it.
        if self._is_over_limit(total) or self._measuring.is_due(self._exact_gap_s()):
            with self._measuring:
                processes = self._tree.measure_exactly()
            total = self._tree.total_bytes(processes)
        if total:
            self._record(total, processes)
        if self._is_over_limit(total):
            self.killed = True
            self.flush()
            self._tree.kill()

    def flush(self) -> None:
        if self._unwritten is not None:
            self._write(self._unwritten)
            self._written = _with_latest(self._written, self._unwritten)
            self._written_at, self._unwritten = time.monotonic(), None

    def _is_over_limit(self, total: int) -> bool:
        return self._host_limit_bytes is not None and total > self._host_limit_bytes

    def _exact_gap_s(self) -> float:
        if self._tree.has_unmeasured:
            return 0.0
        return _EXACT_S if len(self._tree) > 1 else _EXACT_ONE_PROCESS_S

    def _has_taken_room(self, total: int) -> bool:
        """Whether the limit must be read again: the job has grown towards it, or was last seen racing there."""
        if not self._read or is_about_to_fill(self._read):
            return True
        return total - self._read[-1].total > (1 - _LESS_ROOM_SHARE) * abs(self._read[-1].headroom or 0)

    def _would_explain_kill(self, headroom: int) -> bool:
        """Whether the file must have this sample now. After a kill that takes us too, its last one is all there is."""
        if not self._written or is_about_to_fill(self._written):
            return True
        written_bytes = self._written[-1].headroom or 0
        return self.near_limit is not None and written_bytes > 0 and headroom < _LESS_ROOM_SHARE * written_bytes

    def _record(self, total: int, processes: list[ProcessMemory]) -> None:
        self.peak_bytes = max(self.peak_bytes, total)
        shm_used, shm_capacity = shared_memory()
        shm_is_filling = (shm_used or 0) > max(self._written_shm_peak, _SHM_FULL_SHARE * (shm_capacity or 0))
        is_notable = total > self._written_peak * _NEW_PEAK_RATIO or shm_is_filling
        if not (processes or is_notable or self._has_taken_room(total)):
            return
        if self._gpu_reading.is_due(_GPU_S):
            with self._gpu_reading:
                self._gpu_uses = self._gpus.read(self._tree.pids)
        limit, headroom = min(self._limits.headrooms(total, self._tree.largest()).items(), key=lambda room: room[1])
        neighbours_bytes, capacity = _held_outside_job(self._gpu_uses)
        if neighbours_bytes > self._written_neighbours_peak + (_NEW_PEAK_RATIO - 1) * capacity:
            is_notable, self._written_neighbours_peak = True, neighbours_bytes
        sample = self._unwritten = Sample(
            round(time.time(), 3), total, limit, headroom, shm_used, shm_capacity, processes, self._gpu_uses, is_notable
        )
        sample.shared_files = self._tree.shared_files_bytes or None
        self._read = _with_latest(self._read, sample)
        if largest := self._tree.largest():
            self._requests.update(largest.pid, used_share(self._read), headroom)
        self.near_limit = sample if is_near_kill(self._read) else None
        # The gap widens with the run's age and its number of processes, so the file grows only logarithmically.
        now = time.monotonic()
        is_due = now - self._written_at >= (now - self._began) * max(4, len(processes)) / 4000
        if is_notable or is_due or self._would_explain_kill(headroom):
            self._written_peak = max(self._written_peak, total)
            self._written_shm_peak = max(self._written_shm_peak, shm_used or 0)
            self.flush()


def _with_latest(samples: list[Sample], latest: Sample) -> list[Sample]:
    return [*samples[:1], *samples[1:][-1:], latest]


def _held_outside_job(uses: list[GpuUse]) -> tuple[int, int]:
    """Returns the most that others hold of one of the job's GPUs, and that GPU's capacity."""
    return max(((gpu.used - gpu.by_job, gpu.capacity) for gpu in uses if gpu.by_job is not None), default=(0, 0))
