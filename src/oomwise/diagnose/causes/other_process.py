"""Other processes hold much of the GPU."""

from __future__ import annotations

from oomwise._base.sizes import format_size
from oomwise.diagnose import policy
from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Command
from oomwise.diagnose.recording.neighbours import gpu_use_at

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
    evidence, confidence = _describe_unlisted(failed, others_bytes)
    return Reason(
        f"other processes hold {format_size(others_bytes)} of the device",
        [Command(comment, tool, changes_results=False)],
        "others",
        others_bytes,
        evidence,
        confidence=confidence,
    )


def _describe_unlisted(failed: FailedAllocation, others_bytes: int) -> tuple[list[str], str]:
    """Returns the evidence and the confidence, which depend on whether anything names those processes."""
    inferred = "That is all that is neither free nor this process's"
    if failed.log and others_bytes > 1.1 * sum(listed := failed.log.event.details.listed_bytes):
        return [f"{inferred}; the message does not list who holds it."], "measured" if listed else "likely"
    view = failed.view
    if view and view.death and view.death.failure and (device := view.device(view.death.device)):
        if (gpu := gpu_use_at(view.death.failure, device, view.samples)) is None:
            return [f"{inferred} tensors and context; the driver did not say who holds it."], "likely"
        if not gpu.other_pids:
            return ["The driver does not list them here, so look from outside this container."], "measured"
        return [f"The driver lists these pids beside the job's: {', '.join(map(str, gpu.other_pids))}."], "measured"
    return [], "measured"


CAUSE = Cause(name="other-process", precedence=200, at_death=AtDeath.OUTSIDE, from_failure=_from_failure)
