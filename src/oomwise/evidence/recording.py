"""A recording in memory: launches, their processes, and the records of each."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from oomwise._base.errors import OomwiseError
from oomwise.evidence.records import Checkpoint, Launch, LaunchEnd, Process, RankExit

if TYPE_CHECKING:
    from oomwise.evidence.snapshots.schema import Snapshot

R = TypeVar("R")

# A launcher polls its ranks at least this often. When one fails it sends the others SIGTERM, and SIGKILL after 30 s.
LAUNCHER_POLL_S = 5.0
_TEARDOWN_S = 60.0
_SIGKILL, _SIGTERM = -9, -15


class RecordLog:
    """The records of one file, by kind and in order."""

    def __init__(self) -> None:
        self._records: defaultdict[type, list[Any]] = defaultdict(list)
        self.in_order: list[object] = []
        self.last_time = 0.0

    def add(self, record: object) -> None:
        self.last_time = max(self.last_time, getattr(record, "time", None) or 0.0)
        self._records[type(record)].append(record)
        self.in_order.append(record)

    def all(self, kind: type[R]) -> list[R]:
        return self._records[kind]

    def last(self, kind: type[R]) -> R | None:
        records = self.all(kind)
        return records[-1] if records else None


class ProcessLog(RecordLog):
    def __init__(self, header: Process, folder: Path) -> None:
        super().__init__()
        self.header = header
        self._folder = folder
        self.last_time = header.time
        # If this process resumed from a checkpoint: the earlier one that trained from scratch. See `link_resumes`.
        self.fresh: ProcessLog | None = None

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The latest record of each checkpoint that the process loaded."""
        return list({record.number: record for record in self.all(Checkpoint)}.values())

    def first(self, count: int) -> "ProcessLog":
        """Returns the log as it was after its first `count` records."""
        earlier = ProcessLog(self.header, self._folder)
        earlier.fresh = self.fresh
        for record in self.in_order[:count]:
            earlier.add(record)
        return earlier

    def snapshot(self, name: str) -> "Snapshot | None":
        """Reads one of the process's allocator snapshots. Returns None if it is missing or truncated."""
        from oomwise.evidence.snapshots import read_snapshot
        from oomwise.evidence.sources import open_source

        with contextlib.suppress(OomwiseError), open_source(self._folder / Path(name).name) as source:
            return read_snapshot(source)
        return None


class LaunchLog(RecordLog):
    """One `oomwise run` or `watch()`. It has no header if the supervisor's file is lost."""

    def __init__(self) -> None:
        super().__init__()
        self.header: Launch | None = None
        self.processes: list[ProcessLog] = []
        self.running = False
        # It has no ending, and is known not to be running on another machine either.
        self.has_vanished = False
        self.cut_short = False

    @property
    def span(self) -> tuple[float, float]:
        """The times of the launch's start and of its last record."""
        headers = [self.header, *(process.header for process in self.processes)]
        began = min((header.time for header in headers if header), default=self.last_time)
        return began, max([began, self.last_time, *(process.last_time for process in self.processes)])

    def first_rank_exits(self) -> list[RankExit]:
        """Returns the ranks that failed by themselves, leaving out those that the launcher then stopped."""
        found: list[RankExit] = []
        for one in sorted(self.all(RankExit), key=lambda one: one.time):
            follows = found and LAUNCHER_POLL_S < one.time - found[-1].time < _TEARDOWN_S
            is_straggler = one.exit_code == _SIGKILL and follows and not self._began_since(one.pid, found[-1].time)
            if one.exit_code != _SIGTERM and not is_straggler:
                found.append(one)
        return found

    def _began_since(self, pid: int, time: float) -> bool:
        return any(process.header.pid == pid and process.header.time > time for process in self.processes)

    def killed_ranks(self) -> set[int]:
        """Returns the pids of the ranks that died of SIGKILL while their launcher survived."""
        ending = self.last(LaunchEnd)
        if ending is not None and ending.signal == "SIGKILL":
            return set()
        return {one.pid for one in self.first_rank_exits() if one.exit_code == _SIGKILL}


@dataclass
class Recording:
    """The launches in one folder. If `stride` is above 1, only one in that many routine records was read."""

    folder: Path
    launches: dict[str, LaunchLog] = field(default_factory=dict)
    damaged_records: int = 0
    stride: int = 1
