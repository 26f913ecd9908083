"""One request is too large for the device, whatever else is on it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise.diagnose import policy, remedies
from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Fix

if TYPE_CHECKING:
    from oomwise.diagnose.fit.card_replay import PredictedFailure


def _from_failure(failed: FailedAllocation) -> Reason | None:
    requested, capacity = failed.figures.requested, failed.figures.capacity
    if failed.log and failed.log.event.details.is_beyond_limit:
        text = "it is larger than any one buffer may be" if failed.where == "mps" else "no device could hold it"
    elif failed.fills_the_device and not failed.is_capped and not failed.had_small_share:
        text = f"it alone would fill the {format_size(capacity or 0)} limit"
    elif not capacity and failed.where != "host" and (requested or 0) >= policy.IMPOSSIBLE_REQUEST_BYTES:
        text = "no device could hold it"
    else:
        return None
    return Reason(text, [remedies.check_shapes(failed.location)], "request", requested)


def _from_fit(failure: PredictedFailure) -> Fix | None:
    size_bytes = failure.request.bytes
    if size_bytes >= failure.capacity and size_bytes > failure.device["peak_allocated"] / 2:
        return [remedies.check_shapes(None), *remedies.shrink_roles(failure.device["roles"], failure.setup)]
    return None


CAUSE = Cause(
    name="oversized-request",
    precedence=160,
    at_death=AtDeath.REQUEST,
    from_failure=_from_failure,
    from_fit=_from_fit,
)
