"""Other processes hold much of the GPU."""

from __future__ import annotations

from oomwise._base.sizes import format_size
from oomwise.diagnose import policy
from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Command

_TOOL_AND_VARIABLE = {
    "cuda": ("nvidia-smi", "CUDA_VISIBLE_DEVICES"),
    "hip": ("rocm-smi --showpids", "HIP_VISIBLE_DEVICES"),
    "xpu": ("xpu-smi ps", "ZE_AFFINITY_MASK"),
}


def _from_failure(failed: FailedAllocation) -> Reason | None:
    others_bytes, capacity = failed.figures.other_processes or 0, failed.figures.capacity
    if not capacity or others_bytes < policy.OTHER_PROCESSES_SHARE * capacity or failed.should_have_fitted:
        return None
    tool, variable = _TOOL_AND_VARIABLE.get(failed.where, _TOOL_AND_VARIABLE["cuda"])
    comment = f"See who they are, then end them or choose another GPU with {variable}"
    listed = failed.log.event.details.listed_bytes if failed.log else None
    is_inferred = listed is not None and others_bytes > 1.1 * sum(listed)
    return Reason(
        f"other processes hold {format_size(others_bytes)} of the device",
        [Command(comment, tool, changes_results=False)],
        "others",
        others_bytes,
        ["That is all that is neither free nor this process's; the message does not list who holds it."] * is_inferred,
        confidence="likely" if is_inferred and not listed else "measured",
    )


CAUSE = Cause(name="other-process", precedence=200, at_death=AtDeath.OUTSIDE, from_failure=_from_failure)
