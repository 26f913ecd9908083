"""Ranks that were meant to have a GPU each all use the same one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise._base.wording import count
from oomwise.diagnose import policy
from oomwise.diagnose.cause import AtDeath, Cause, Hint, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Advice, Setting
from oomwise.diagnose.recording.neighbours import outside_allocator_bytes

if TYPE_CHECKING:
    from oomwise.diagnose.logs.failure_context import FailureContext

_FEWEST_SIBLINGS = 2
# Ranks run the same code, so what they leave on GPU 0 differs by no more than this factor.
_SIBLING_SPREAD = 1.25
_COMMENT = 'Load checkpoints with map_location="cpu", and choose the device at the top of the script'
_SET_DEVICE = 'import os, torch; torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'


def _from_failure(failed: FailedAllocation) -> Reason | None:
    """Compares UUIDs, since each rank may see its own card as `cuda:0`."""
    view = failed.view
    device = view.device(view.death.device) if view and view.death else None
    if view is None or view.rank is None or device is None or device.uuid is None or device.capacity is None:
        return None
    held_by_rank = {}
    for other in view.peers:
        for name in other.accelerators:
            same, peak = other.device(name), other.peaks.get(name)
            if same and peak and same.uuid == device.uuid and other.rank not in (None, view.rank):
                held_by_rank[other.rank] = peak.reserved or 0
    held_bytes = sum(held_by_rank.values())
    # Those are peaks, which they may have given back. Nor does one UUID prove that two MIG slices share memory.
    if view.death and view.death.failure and (room := outside_allocator_bytes(view.death.failure, device)) is not None:
        held_bytes = min(held_bytes, room)
    if held_bytes < policy.SMALLEST_SHARE * device.capacity:
        return None
    text = f"{count(len(held_by_rank), 'other rank')} reserved {format_size(held_bytes)} of the same GPU"
    return Reason(text, [Setting(_COMMENT, _SET_DEVICE, changes_results=False)], "others", held_bytes)


def _from_log(context: FailureContext, reason: Reason) -> Hint | None:
    details, sizes = context.event.details, context.event.details.listed_bytes
    are_alike = len(sizes) >= _FEWEST_SIBLINGS and max(sizes) <= _SIBLING_SPREAD * min(sizes)
    is_distributed = context.rank is not None or context.setup.launcher is not None
    # A launcher starts its ranks one after another, so their pids are close together.
    pids = details.listed_pids
    is_distributed |= len(pids) > _FEWEST_SIBLINGS and pids[-1] - pids[0] <= len(pids)
    if not (
        reason.filled_by == "others" and details.device_index == 0 and is_distributed and (context.rank or are_alike)
    ):
        return None
    alike = "of about one size" if any(sizes) else "that started together"
    sign = f"{len(sizes)} processes {alike} share GPU 0" if are_alike else f"Rank {context.rank} is on GPU 0"
    return Hint(
        f"{sign}, so the other processes may be this job's own ranks.",
        [Advice(_COMMENT, _SET_DEVICE, changes_results=False)],
    )


CAUSE = Cause(
    name="ranks-on-one-gpu",
    precedence=190,
    at_death=AtDeath.OUTSIDE,
    from_failure=_from_failure,
    from_log=_from_log,
)
