"""Finds and kills every process of a trial run, also one whose parent has gone."""

import contextlib
import functools
import hashlib
import os
import sys
import time
from pathlib import Path

import psutil

_LONGEST_WAIT_S = 10.0
_POLL_S = 0.005


def marker_variable(scratch: Path) -> str:
    """Returns the name of the variable that marks the processes of this scratch folder, where no limit can."""
    return scratch.name.upper().replace("-", "_")


def mark_this_process(scratch: Path) -> None:
    """Marks it by a limit that Linux no longer applies. Every descendant inherits that, whatever its variables."""
    if _can_mark_by_limit():
        psutil.Process().rlimit(psutil.RLIMIT_LOCKS, (_marker_limit(scratch), psutil.RLIM_INFINITY))


def _marker_limit(scratch: Path) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(scratch)).digest()[:7], "big")


@functools.cache
def _can_mark_by_limit() -> bool:
    """It tries to set the limit to what it is, since gVisor shows it as unlimited and refuses any change."""
    if sys.platform != "linux":
        return False
    try:
        psutil.Process().rlimit(psutil.RLIMIT_LOCKS, limits := psutil.Process().rlimit(psutil.RLIMIT_LOCKS))
    except (psutil.Error, OSError):
        return False
    return limits[1] == psutil.RLIM_INFINITY


def kill_users_of(scratch: Path, first: psutil.Process | None = None) -> None:
    """Kills them, and waits until their memory is free. All are stopped first, so that none starts another."""
    members: set[psutil.Process] = set()
    known = {first} if first is not None and first.is_running() else set()
    deadline = time.monotonic() + _LONGEST_WAIT_S
    try:
        while time.monotonic() < deadline and (new := (known | _find(scratch, members)) - members):
            members |= new
            for process in new:
                with contextlib.suppress(psutil.Error):
                    process.suspend()
    finally:
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.kill()
    while time.monotonic() < deadline and any(map(_is_alive, members)):
        time.sleep(_POLL_S)


def _find(scratch: Path, known: set[psutil.Process]) -> set[psutil.Process]:
    """Returns the marked processes, and those that share a session with a known one or are its children."""
    pids = {process.pid for process in known}
    sessions = set(map(_session, pids)) - {None, _session(os.getpid())}
    found = set()
    for pid in set(psutil.pids()) - pids - {os.getpid()}:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if (pids and (process.ppid() in pids or _session(pid) in sessions)) or is_marked(process, scratch):
                found.add(process)
    return found


def is_marked(process: psutil.Process, scratch: Path) -> bool:
    if _can_mark_by_limit():
        return process.rlimit(psutil.RLIMIT_LOCKS)[0] == _marker_limit(scratch)
    return marker_variable(scratch) in process.environ()


def _session(pid: int) -> int | None:
    with contextlib.suppress(OSError, AttributeError):
        return os.getsid(pid) or None
    return None


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        # The first thread is a zombie while the others still hold the memory.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
