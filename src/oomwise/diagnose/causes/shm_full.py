"""/dev/shm, through which DataLoader workers hand over batches, is full."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oomwise._base.devices import SHARED_MEMORY
from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.fixes import Advice, Fix, Flag

if TYPE_CHECKING:
    from oomwise.diagnose.recording.process_view import SilentEnd

# The batch that did not fit is gone by the next sample, so /dev/shm is seldom seen quite full.
_FULL_SHARE = 0.9
_LAST_SAMPLES = 3
_FIX: Fix = [
    Flag("Give the container more", "docker run", "--shm-size=8g", changes_results=False),
    Advice("Or use fewer workers and a lower prefetch_factor", changes_results=False),
]


def _from_silent_end(end: SilentEnd) -> Finding | None:
    """Looks at the last samples, since a worker that finds /dev/shm full may die of SIGBUS without a word."""
    if end.ending is None or end.ending.exit_code == 0 or end.ending.signal not in (None, "SIGBUS"):
        return None
    for sample in end.samples[-_LAST_SAMPLES:]:
        if sample.shm_used and sample.shm_capacity and sample.shm_used >= _FULL_SHARE * sample.shm_capacity:
            return CAUSE.finding(
                SHARED_MEMORY,
                "/dev/shm, through which workers hand over batches, was full when the job failed.",
                _FIX,
                confidence="likely",
                evidence=[f"{format_size(sample.shm_used)} of its {format_size(sample.shm_capacity)} was in use."],
            )
    return None


def _from_failure(failed: FailedAllocation) -> Reason | None:
    if failed.where != SHARED_MEMORY:
        return None
    message = failed.log.event.sign.name if failed.log else None
    text = "/dev/shm, through which workers hand over batches, is full"
    if message in ("nccl-shm", "ray-shm"):
        text = "the container's shared memory is too small for its buffers"
    return Reason(text, _FIX, "workers", confidence="likely" if message == "bus-error" else "measured")


CAUSE = Cause(
    name="shm-full",
    precedence=150,
    at_death=AtDeath.OUTSIDE,
    from_silent_end=_from_silent_end,
    from_failure=_from_failure,
)
