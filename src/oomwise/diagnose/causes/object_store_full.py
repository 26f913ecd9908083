"""Ray's object store is full of objects that the job still refers to."""

from __future__ import annotations

from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Advice, Command, Fix

_FIX: Fix = [
    Command(
        "See which references are alive, and drop those that you no longer need", "ray memory", changes_results=False
    ),
    Advice("Or make the store larger", "ray.init(object_store_memory=...)", changes_results=False),
    Advice("Or free some disk, so that Ray can spill objects to it", changes_results=False),
]


def _from_failure(failed: FailedAllocation) -> Reason | None:
    if failed.log is None or failed.log.event.sign.name != "ray-store":
        return None
    return Reason("its object store is full, and nothing in it could be evicted or spilled", _FIX)


CAUSE = Cause(name="object-store-full", precedence=135, at_death=AtDeath.OUTSIDE, from_failure=_from_failure)
