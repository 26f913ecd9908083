"""An allocation failed, and the evidence cannot tell why."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oomwise._base.oom_messages import MessageKind
from oomwise._base.sizes import format_size
from oomwise.diagnose import policy
from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Advice, Command, Fix, Flag

if TYPE_CHECKING:
    from oomwise.diagnose.logs.failure_context import FailureContext

# A process that wanted less than this share of the device did not fill it, whoever did.
_SMALLEST_FILLING_SHARE = 0.5
_NOT_FULL: Fix = [
    Advice(
        "Check the shapes on that line, since one request may have been larger than that.\n"
        "Libraries such as NCCL and CuPy cannot use PyTorch's cache, so call torch.cuda.empty_cache() before them.\n"
        "The same error comes when another GPU that the job touches is full, or host memory cannot be pinned",
        changes_results=False,
    )
]


def _from_failure(failed: FailedAllocation) -> Reason | None:
    figures, context = failed.figures, failed.log
    if failed.had_small_share and (failed.fills_the_device or failed.should_have_fitted):
        text = f"this process could have only {format_size(figures.capacity or 0)} of the device"
        return Reason(text, [Command("See who else uses the device", "nvidia-smi", changes_results=False)])
    if failed.view and figures.requested is None and (room_bytes := _room_bytes(failed)):
        return Reason(f"the error gives no size, and no tensor used {format_size(room_bytes)} of the device", _NOT_FULL)
    if not figures.capacity:
        text = "the device's counters do not show why"
    elif failed.should_have_fitted:
        text = f"{format_size(figures.free or 0)} was free, so it should have fitted"
    elif not _shows_what_filled_it(failed, figures.capacity):
        text = "the figures do not say what holds the device"
    else:
        return None
    if context is None:
        comment = "Run it again with the allocator's history"
        return Reason(text, [Flag(comment, "oomwise run", "--trace", changes_results=False)])
    if not figures.capacity or figures.free is None:
        text = (
            "oomwise does not know its wording"
            if context.event.quote
            else "the message gives too few figures to say why"
        )
    return Reason(text, [context.rerun("To get the cause")], evidence=_other_explanations(failed, context))


def _room_bytes(failed: FailedAllocation) -> int:
    """Returns what was free or only cached, or 0 if that is unknown or no more than a full device has."""
    figures = failed.figures
    if figures.capacity is None or figures.reserved is None:
        return 0
    room_bytes = failed.unused_bytes + (figures.capacity - figures.reserved if figures.free is None else figures.free)
    return room_bytes if room_bytes > policy.FRAGMENTED_SHARE * figures.capacity + policy.LARGE_CONTEXT_BYTES else 0


def _shows_what_filled_it(failed: FailedAllocation, capacity: int) -> bool:
    figures = failed.figures
    if figures.allocated is None:
        return False
    outside_bytes = max(policy.LARGE_CONTEXT_BYTES, failed.log.outside_pytorch_bytes if failed.log else 0)
    wanted_bytes = figures.allocated + failed.unused_bytes + outside_bytes + (figures.requested or 0)
    if wanted_bytes < _SMALLEST_FILLING_SHARE * capacity:
        return False
    is_nearly_full = figures.allocated + (figures.requested or 0) >= (1 - policy.FRAGMENTED_SHARE) * capacity
    return figures.reserved is not None or failed.where == "mps" or is_nearly_full


def _other_explanations(failed: FailedAllocation, context: FailureContext) -> list[str]:
    if context.passes_through("pin_memory"):
        return ["It failed while pinning host memory, which CUDA reports in the same words as a full GPU."]
    if failed.had_room:
        return [
            "Another process may have just freed memory, or the driver lacked host RAM or, on Windows, paging file."
        ]
    if context.event.sign.kind is MessageKind.SUSPECT:
        return ["A bad index in an earlier kernel, or a mismatched install, can give the same error."]
    return []


CAUSE = Cause(name="undetermined", precedence=210, at_death=AtDeath.SYMPTOM, from_failure=_from_failure)
