"""Finds the run that was killed with its supervisor before this one started, and so never printed a verdict."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from oomwise.evidence.launch_ids import DEFAULT_ROOT
from oomwise.evidence.reader import RecordingReader, decode
from oomwise.evidence.recording import Recording
from oomwise.evidence.records import Launch
from oomwise.evidence.resumes import link_resumes
from oomwise.evidence.writer import SUFFIX, node_name
from oomwise.supervise.liveness import HEARTBEAT_S, is_alive

# After this long without a heartbeat, a supervisor on another node is dead, and not a peer of ours.
SILENCE_S = 6 * HEARTBEAT_S
# Every node of a large job looks, so each opens only the latest files.
_MOST_FILES = 64
_TAIL_BYTES = 512


class _Run(NamedTuple):
    folder: Path
    header: Launch
    touched_at: float
    has_ending: bool


def find_dead_run(own_file: Path, program: str) -> Recording | None:
    """Returns its recording, unless a later run has come and gone: that one has reported it."""
    now = own_file.stat().st_mtime  # by the file server's clock, as are the others' heartbeats
    runs = [
        run
        for run in map(_read_ends, _earlier_files(own_file))
        if run and (run.folder == own_file.parent or run.header.program == program)
    ]
    over = [run for run in runs if run.has_ending or _is_dead(run, now)]
    last_start = max((run.header.time for run in over), default=0.0)
    dead = [run for run in over if not run.has_ending and max(run.touched_at, run.header.time) >= last_start]
    if not dead:
        return None
    run = max(dead, key=lambda one: (one.header.node == node_name(), -one.touched_at))
    recording = RecordingReader(run.folder, run.header.launch_id).refresh()
    for launch in recording.launches.values():
        launch.has_vanished = True
    link_resumes(recording, is_whole_folder=False)
    return recording


def _earlier_files(own_file: Path) -> list[Path]:
    """Returns the latest supervisors' files. With no `--out`, each run has its own folder under `.oomwise/`."""
    folder, pattern = own_file.parent, f"*-supervisor-*{SUFFIX}"
    files = folder.parent.glob(f"*/{pattern}") if folder.parent.name == DEFAULT_ROOT.name else folder.glob(pattern)
    return sorted((file for file in files if file.name < own_file.name), key=lambda file: file.name)[-_MOST_FILES:]


def _read_ends(path: Path) -> _Run | None:
    with contextlib.suppress(OSError, ValueError, msgspec.ValidationError), path.open("rb") as file:
        header, status = decode(json.loads(file.readline())), os.fstat(file.fileno())
        file.seek(max(0, status.st_size - _TAIL_BYTES))
        if isinstance(header, Launch):
            return _Run(path.parent, header, status.st_mtime, b'{"kind":"ending"' in file.read())
    return None


def _is_dead(run: _Run, now: float) -> bool:
    return not is_alive(run.header) if run.header.node == node_name() else now - run.touched_at > SILENCE_S
