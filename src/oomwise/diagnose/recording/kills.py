"""Tells how close a job is to its limit of host memory, and whether that limit is what killed it."""

from collections.abc import Sequence

from oomwise.diagnose.policy import NEAR_LIMIT_SHARE
from oomwise.evidence.recording import LaunchLog
from oomwise.evidence.records import LaunchEnd, Sample, StopRequest

# An rlimit refuses an allocation, and kills nothing.
_REFUSING_LIMITS = ("address-space", "data-segment")
# The kernel keeps some of the job's code in memory to the end, so the last reading is seldom quite at the limit.
_FULL_SHARE = 0.98
# Memory that rises is read ten times a second, and less often on a busy machine.
_UNSEEN_S = 0.3
# Only from here on does a fast rise say more than that the job is starting.
_RISING_SHARE = 0.6
# Longer than the usual waits between a scheduler's SIGTERM and its SIGKILL.
_GRACE_S = 600.0


def used_share(samples: Sequence[Sample]) -> float:
    """Returns how much of its room the job has used at the last sample. Page cache does not count.

    What it had at the first sample counts as room too, since tmpfs or a GPU can take memory that no process shows.
    """
    if not samples or (last := samples[-1]).headroom is None or last.limit is None:
        return 0.0
    if last.limit.source in _REFUSING_LIMITS:
        return 0.0
    room_bytes = max(last.total + last.headroom, min(samples[0].headroom or 0, last.limit.bytes), 1)
    return 1 - last.headroom / room_bytes


def is_about_to_fill(samples: Sequence[Sample]) -> bool:
    """Whether memory was rising so fast that it could reach the limit before the next sample."""
    if len(samples) < 2 or used_share(samples) < _RISING_SHARE:
        return False
    before, last = samples[-2:]
    return (last.total - before.total) * _UNSEEN_S > max(0, last.headroom or 0) * (last.time - before.time)


def is_near_kill(samples: Sequence[Sample]) -> bool:
    return used_share(samples) > NEAR_LIMIT_SHARE or is_about_to_fill(samples)


def was_asked_to_stop(launch: LaunchLog) -> bool:
    request = launch.last(StopRequest)
    return request is not None and launch.span[1] - request.time < _GRACE_S


def was_killed_for_memory(launch: LaunchLog) -> str | None:
    """Returns how sure it is that the host's memory ended the launch: `measured`, `likely`, `possible` or None."""
    ending, samples = launch.last(LaunchEnd), launch.all(Sample)
    if ending is not None and ending.killer in ("host-limit", "kernel-oom"):
        return "measured"
    if launch.running:
        return None
    share = used_share(samples)
    is_full = share > _FULL_SHARE or (is_about_to_fill(samples) and launch.span[1] - samples[-1].time < 1)
    is_near = is_full or share > NEAR_LIMIT_SHARE
    if ending is None:
        if was_asked_to_stop(launch):  # the checkpoint that it then saves can still be too much
            return "possible" if is_full else None
        return "likely" if is_full and launch.has_vanished else "possible" if is_near else None
    if ending.killer == "probable-kernel-oom" and ending.signal in (None, "SIGKILL"):
        return "likely" if is_near else "possible" if ending.signal or share else None
    if share >= 1 and ending.killer in (None, "other") and (limit := samples[-1].limit) and limit.source == "slurm":
        return {"SIGKILL": "likely", "SIGTERM": "possible"}.get(ending.signal or "")
    is_unexplained = ending.killer is None and (ending.signal == "SIGKILL" or ending.exit_code is None)
    return "possible" if is_unexplained and is_near else None
