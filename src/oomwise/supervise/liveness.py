"""Tells which launches of a recording are still running."""

import contextlib
import time
from pathlib import Path

import psutil

from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import Launch, LaunchEnd
from oomwise.evidence.writer import SUFFIX, node_name

# A supervisor writes samples less often as the run gets longer, but it touches its file this often.
HEARTBEAT_S = 5.0
_LONGEST_SILENCE_S = 120.0
_SILENT_SHARE_OF_AGE = 0.03


def mark_running(recording: Recording, trusts_other_nodes: bool = False) -> None:
    """Sets `running` on each launch. With `trusts_other_nodes`, one on another machine runs while it keeps writing."""
    for launch_id, launch in recording.launches.items():
        if launch.header is None or launch.last(LaunchEnd) is not None:
            launch.running = False
        elif launch.header.node == node_name():
            launch.running = is_alive(launch.header)
            launch.has_vanished = not launch.running
        else:
            launch.has_vanished = not (_wrote_recently(launch) and _has_heartbeat(recording.folder, launch_id, launch))
            launch.running = trusts_other_nodes and not launch.has_vanished


def is_alive(header: Launch) -> bool:
    if header.pid_started is None:
        return False
    try:
        job = psutil.Process(header.pid)
        return abs(job.create_time() - header.pid_started) < 2 and job.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False


def _wrote_recently(launch: LaunchLog) -> bool:
    began, last_write = launch.span
    return time.time() - last_write < max(_LONGEST_SILENCE_S, (last_write - began) * _SILENT_SHARE_OF_AGE)


def _has_heartbeat(folder: Path, launch_id: str, launch: LaunchLog) -> bool:
    """Copying a recording renews its files' times, so this can only show that a launch is over."""
    times = [launch.span[1]]
    with contextlib.suppress(OSError):
        times += [file.stat().st_mtime for file in folder.glob(f"*-supervisor-*{SUFFIX}") if launch_id in file.name]
    return time.time() - max(times) < _LONGEST_SILENCE_S
