"""A recording in memory: launches, their processes, and the records of each."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from oomwise._errors import OomwiseError
from oomwise.evidence.records import Launch, Process

if TYPE_CHECKING:
    from oomwise.evidence.snapshots.schema import Snapshot

R = TypeVar("R")


class Log:
    """The records of one file, by kind and in order."""

    def __init__(self) -> None:
        self._records: defaultdict[type, list[Any]] = defaultdict(list)
        self.in_order: list[object] = []

    def add(self, record: object) -> None:
        self._records[type(record)].append(record)
        self.in_order.append(record)

    def all(self, kind: type[R]) -> list[R]:
        return self._records[kind]

    def last(self, kind: type[R]) -> R | None:
        records = self.all(kind)
        return records[-1] if records else None


class ProcessLog(Log):
    def __init__(self, header: Process, folder: Path) -> None:
        super().__init__()
        self.header = header
        self._folder = folder

    def first(self, count: int) -> "ProcessLog":
        """The log as it was when it had that many records."""
        earlier = ProcessLog(self.header, self._folder)
        for record in self.in_order[:count]:
            earlier.add(record)
        return earlier

    def snapshot(self, name: str) -> "Snapshot | None":
        """Read only on demand, since it is large. None if it is lost or was cut short."""
        from oomwise.evidence.snapshots import read_snapshot
        from oomwise.evidence.sources import open_source

        with contextlib.suppress(OomwiseError), open_source(self._folder / Path(name).name) as source:
            return read_snapshot(source)
        return None


class LaunchLog(Log):
    """One `oomwise run` or `watch()`. It has no header if the supervisor's file is lost."""

    def __init__(self) -> None:
        super().__init__()
        self.header: Launch | None = None
        self.processes: list[ProcessLog] = []
        self.running = False
        self.cut_short = False


@dataclass
class Recording:
    folder: Path
    launches: dict[str, LaunchLog] = field(default_factory=dict)
    damaged_records: int = 0
