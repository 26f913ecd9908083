"""accelerate lowered the batch size after each OOM, and even one row did not fit."""

from __future__ import annotations

from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Advice, Fix


def _from_failure(failed: FailedAllocation) -> Reason | None:
    if (context := failed.log) is None or context.event.sign.name != "no-batch":
        return None
    fix: Fix = [Advice("Truncate the longest rows, with a lower max_length", changes_results=True)]
    if not context.setup.is_checkpointed:
        fix.append(Advice("Or turn on gradient checkpointing", changes_results=False))
    fix += [
        Advice("Or shrink the model's own share, with LoRA or an 8-bit optimizer", changes_results=True),
        context.rerun("With auto_find_batch_size off, to see the OOM that it hides"),
    ]
    evidence = ["The search also counts some cuDNN errors, and an OOM in evaluation, as a batch that is too large."]
    return Reason("memory ran out even with one row", fix, evidence=evidence)


CAUSE = Cause(name="no-batch-fits", precedence=134, at_death=AtDeath.OUTSIDE, from_failure=_from_failure)
