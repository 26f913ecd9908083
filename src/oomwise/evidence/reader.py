"""Reads a recording's folder, also while it is being written."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path

from oomwise._base import progress
from oomwise._base.collector import collector_paused
from oomwise._base.errors import OomwiseError
from oomwise.evidence import DEFAULT_ROOT
from oomwise.evidence.codec import decode
from oomwise.evidence.recording import LaunchLog, ProcessLog, Recording, RecordLog
from oomwise.evidence.records import FORMAT, Launch, Process, Rank, RankExit
from oomwise.evidence.thinning import stride_for, thinned
from oomwise.evidence.writer import SUFFIX


@dataclass
class _Cursor:
    offset: int = 0
    log: RecordLog | None = None


class RecordingReader:
    def __init__(self, folder: Path, launch_id: str = "") -> None:
        self.recording = Recording(folder)
        self._pattern = f"{launch_id}*{SUFFIX}"
        self._cursors: dict[Path, _Cursor] = {}

    def refresh(self) -> Recording:
        """Take in what has been appended. A line without its end is being written or torn, and waits."""
        paths = sorted(self.recording.folder.glob(self._pattern))
        if not self._cursors:
            self.recording.stride = stride_for(sum(path.stat().st_size for path in paths), len(paths))
        for path in progress.counting(paths, "reading the recording"):
            self._read_on(path, self._cursors.setdefault(path, _Cursor()))
        return self.recording

    def _read_on(self, path: Path, cursor: _Cursor) -> None:
        with path.open("rb") as file:
            file.seek(cursor.offset)
            *lines, unfinished = file.read().split(b"\n")
            cursor.offset = file.tell() - len(unfinished)
        for line in thinned(lines, self.recording.stride):
            try:
                self._take(line, cursor)
            except (ValueError, RecursionError):
                self.recording.damaged_records += 1

    def _take(self, line: bytes, cursor: _Cursor) -> None:
        fields = json.loads(line.decode())
        if not isinstance(fields, dict):
            raise ValueError("not a record")
        version = fields.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise OomwiseError(
                f"{self.recording.folder} has format {version}, and this oomwise reads up to format {FORMAT}: "
                "upgrade oomwise"
            )
        record = decode(fields)
        if isinstance(record, Launch):
            launch = cursor.log = self._launch(record.launch_id)
            launch.header = record
        elif isinstance(record, Process):
            process = cursor.log = ProcessLog(record, self.recording.folder)
            self._launch(record.launch_id).processes.append(process)
        elif isinstance(record, RankExit):
            self._launch(record.launch_id).add(record)
        elif cursor.log is None:
            raise ValueError("a record before its file's header")
        elif isinstance(record, Rank) and isinstance(cursor.log, ProcessLog):
            cursor.log.header.rank = record.rank
        elif record is not None:
            cursor.log.add(record)

    def _launch(self, launch_id: str) -> LaunchLog:
        return self.recording.launches.setdefault(launch_id, LaunchLog())


def read_recording(folder: Path) -> Recording:
    how = "pass the folder that `oomwise run` printed"
    try:
        if not folder.is_dir():
            raise OomwiseError(f"{folder} {'is a file' if folder.exists() else 'does not exist'}: {how}")
        with collector_paused():
            recording = RecordingReader(folder).refresh()
    except OSError as error:
        raise OomwiseError(f"cannot read {error.filename} ({error.strerror}): check its permissions") from error
    if not recording.launches:
        raise OomwiseError(f"{folder} holds no recording: {how}")
    return recording


def latest_recording() -> Path:
    """The folder under `.oomwise/` whose launch began last. File names start with the launch's time."""
    files = list(DEFAULT_ROOT.glob(f"*/*{SUFFIX}"))
    if not files:
        raise OomwiseError(
            f"no recording under {DEFAULT_ROOT}/ here: pass its folder, or make one with `oomwise run train.py`"
        )
    return max(files, key=lambda file: file.name).parent


def launches_beside(recording: Recording) -> int:
    """How many launches that the recording lacks have written to its folder since it began."""
    began = min((launch.span[0] for launch in recording.launches.values()), default=math.inf)
    others = 0
    for path in recording.folder.glob(f"*-supervisor-*{SUFFIX}"):
        with contextlib.suppress(OSError):
            others += not path.name.startswith(tuple(recording.launches)) and path.stat().st_mtime > began
    return others
