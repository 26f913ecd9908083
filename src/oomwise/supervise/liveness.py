"""Tells which launches of a recording are still running."""

import time

import psutil

from oomwise.evidence.recording import LaunchLog, Recording
from oomwise.evidence.records import Launch, LaunchEnd
from oomwise.evidence.writer import node_name

# A supervisor's samples thin out as the run ages.
_LONGEST_SILENCE_S = 120.0
_SILENT_SHARE_OF_AGE = 0.03


def mark_running(recording: Recording, trusts_other_nodes: bool = False) -> None:
    """A launch on another machine cannot be seen. If trusted, it runs for as long as it keeps writing."""
    for launch in recording.launches.values():
        if launch.header is None or launch.last(LaunchEnd) is not None:
            launch.running = False
        elif launch.header.node == node_name():
            launch.running = _is_here(launch.header)
        else:
            launch.running = trusts_other_nodes and _was_heard_lately(launch)


def _is_here(header: Launch) -> bool:
    if header.pid_started is None:
        return False
    try:
        job = psutil.Process(header.pid)
        return abs(job.create_time() - header.pid_started) < 2 and job.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False


def _was_heard_lately(launch: LaunchLog) -> bool:
    began, heard = launch.span
    return time.time() - heard < max(_LONGEST_SILENCE_S, (heard - began) * _SILENT_SHARE_OF_AGE)
