"""Tells which launches of a recording are still running."""

import time

import psutil

from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import Launch, LaunchEnd
from oomwise.evidence.writer import node_name

# A supervisor writes samples less often as the run gets longer.
_LONGEST_SILENCE_S = 120.0
_SILENT_SHARE_OF_AGE = 0.03


def mark_running(recording: Recording, trusts_other_nodes: bool = False) -> None:
    """Sets `running` on each launch. With `trusts_other_nodes`, one on another machine runs while it keeps writing."""
    for launch in recording.launches.values():
        if launch.header is None or launch.last(LaunchEnd) is not None:
            launch.running = False
        elif launch.header.node == node_name():
            launch.running = _is_alive(launch.header)
        else:
            launch.running = trusts_other_nodes and _wrote_recently(launch)


def _is_alive(header: Launch) -> bool:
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
