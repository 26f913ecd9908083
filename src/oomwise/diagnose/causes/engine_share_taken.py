"""An inference engine claims a share of the whole GPU when it starts, and something else holds part of that."""

from __future__ import annotations

import math

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Advice, Command

# What is free moves a little from one start to the next.
_MARGIN_PERCENT = 2
# A smaller share than this seldom holds a model's weights.
_SMALLEST_PERCENT = 10
_SEE_WHO = Command(
    "See who holds the rest, such as an earlier server or a trainer", "nvidia-smi", changes_results=False
)

_BY_MESSAGE = {
    "vllm-not-free": Reason("less is free than gpu_memory_utilization asks for", [_SEE_WHO], "others"),
    "vllm-profiling": Reason(
        "something else took or freed memory on it meanwhile",
        [_SEE_WHO, Advice("Start engines one after another, or give each a GPU of its own", changes_results=False)],
        "others",
    ),
    "sglang-unbalanced": Reason(
        "some have much less free than others",
        [_SEE_WHO, Advice("End those, or choose free GPUs with CUDA_VISIBLE_DEVICES", changes_results=False)],
        "others",
    ),
}


def _from_failure(failed: FailedAllocation) -> Reason | None:
    if failed.log is None or (reason := _BY_MESSAGE.get(failed.log.event.sign.name)) is None:
        return None
    if failed.log.event.sign.name != "vllm-not-free":
        return reason
    free, capacity, example, evidence = failed.figures.free, failed.figures.capacity, "", []
    if free is not None and capacity and free <= capacity:
        evidence = [f"{format_size(free)} of {format_size(capacity)} was free."]
        if (percent := math.floor(100 * free / capacity) - _MARGIN_PERCENT) < _SMALLEST_PERCENT:
            evidence.append("That is too little for a lower gpu_memory_utilization to help.")
            return reason._replace(evidence=evidence)
        example = f"gpu_memory_utilization={percent / 100}"
    lower = Advice("Or lower gpu_memory_utilization to what is free", example, changes_results=False)
    return reason._replace(fix=[*reason.fix, lower], evidence=evidence)


CAUSE = Cause(name="engine-share-taken", precedence=132, at_death=AtDeath.OUTSIDE, from_failure=_from_failure)
