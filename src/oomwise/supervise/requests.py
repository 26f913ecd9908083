"""Asks a process of the job to record what it holds, while there is still time."""

import contextlib
import os

from oomwise._base.job_environment import REQUEST_SIGNAL
from oomwise._base.sizes import MIB
from oomwise.evidence.recording import LaunchLog
from oomwise.evidence.records import Sample, Workers

_FIRST_SHARE_OF_LIMIT = 0.7
# The answer itself takes up to about 20 MiB.
_SMALLEST_HEADROOM_BYTES = 32 * MIB
_FIRST_WORKER_GROWTH_BYTES = 32 * MIB
_WORKER_GROWTH_RATIO = 1.5


def _ask(pid: int) -> None:
    if REQUEST_SIGNAL is not None:
        with contextlib.suppress(OSError):
            os.kill(pid, REQUEST_SIGNAL)


class LimitRequests:
    """Asks as the job nears its limit, and again each time that the room left has halved."""

    def __init__(self) -> None:
        self._next_headroom_bytes = float("inf")

    def update(self, pid: int, used_share: float, headroom_bytes: int) -> None:
        is_due = used_share >= _FIRST_SHARE_OF_LIMIT and headroom_bytes <= self._next_headroom_bytes
        if is_due and headroom_bytes >= _SMALLEST_HEADROOM_BYTES:
            self._next_headroom_bytes = headroom_bytes / 2
            _ask(pid)


class WorkerRequests:
    """Asks one DataLoader worker, each time that it has grown by half. The first answer is the baseline."""

    def __init__(self) -> None:
        self._first_bytes: dict[int, int] = {}
        self._asked_at_bytes: dict[int, int] = {}
        self._most_bytes = 0

    def update(self, launch: LaunchLog) -> None:
        latest = next((sample for sample in reversed(launch.all(Sample)) if sample.processes), None)
        pids = {start.pids[0] for process in launch.processes[:1] for start in process.all(Workers)}
        for worker in (one for one in latest.processes if one.pid in pids) if latest else ():
            grown_bytes = worker.resident - self._first_bytes.setdefault(worker.pid, worker.resident)
            # Each epoch's new workers are asked only if they outgrow the last.
            asked_bytes = self._asked_at_bytes.get(worker.pid, self._most_bytes)
            if grown_bytes >= max(_FIRST_WORKER_GROWTH_BYTES, _WORKER_GROWTH_RATIO * asked_bytes):
                self._asked_at_bytes[worker.pid] = self._most_bytes = grown_bytes
                _ask(worker.pid)
