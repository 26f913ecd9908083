"""A per-process memory fraction refused a request that the device had room for."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise.diagnose.cause import AtDeath, Cause, Reason
from oomwise.diagnose.failed_allocation import FailedAllocation
from oomwise.diagnose.fixes import Advice, Fix, Setting

if TYPE_CHECKING:
    from oomwise.diagnose.fit.card_replay import PredictedFailure

# Messages print sizes to two decimals.
_ROUNDING = 0.99


def _lift(where: str) -> Fix:
    code = f"torch.{'xpu' if where == 'xpu' else 'cuda'}.set_per_process_memory_fraction(1.0)"
    return [Setting("", code, changes_results=False)]


def _from_failure(failed: FailedAllocation) -> Reason | None:
    figures = failed.figures
    if failed.is_capped and failed.trace:
        free, reserved = format_size(figures.free or 0), format_size(figures.reserved or 0)
        text = f"the device had {free} free, so a cap held this process to about {reserved}"
        return Reason(text, _lift(failed.where), avoidable_bytes=figures.free, confidence="likely")
    if failed.is_capped:
        advice = "Raise per_process_memory_fraction in the allocator's settings, or remove it"
        return Reason("it would pass this process's memory fraction", [Advice(advice, changes_results=False)])
    if not (figures.allowed and figures.capacity and figures.allowed < _ROUNDING * figures.capacity):
        return None
    needed_bytes = (figures.reserved or figures.allocated or 0) + (figures.requested or 0)
    if not failed.had_room and needed_bytes <= _ROUNDING * figures.allowed:
        return None
    text = f"this process may use only {format_size(figures.allowed)} of {format_size(figures.capacity)}"
    return Reason(text, _lift(failed.where), avoidable_bytes=figures.capacity - figures.allowed)


def _from_fit(failure: PredictedFailure) -> Fix | None:
    is_cap_at_fault = failure.settings.fraction and failure.fits_with(
        dataclasses.replace(failure.settings, fraction=None)
    )
    return _lift("cuda") if is_cap_at_fault else None


CAUSE = Cause(
    name="memory-cap", precedence=180, at_death=AtDeath.OUTSIDE, from_failure=_from_failure, from_fit=_from_fit
)
