"""A failed allocation as causes read it, whether it comes from a recording, a log or a snapshot."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from oomwise._base.sizes import GIB
from oomwise.evidence.oom_figures import OomFigures

if TYPE_CHECKING:
    from oomwise.diagnose.logs.failure_context import FailureContext
    from oomwise.diagnose.recording.process_view import ProcessView
    from oomwise.diagnose.snapshots.device_trace import DeviceTrace

# The context and the weights take the rest, so a request of this share can never fit.
_WHOLE_DEVICE_SHARE = 0.9
_MOSTLY_FREE_SHARE = 0.5
# People train on no card smaller than this.
_SMALLEST_CARD_BYTES = 3 * GIB


class FailedAllocation(NamedTuple):
    """At most one of `view`, `log` and `trace` is set. It `is_capped` if a memory fraction is known to be at fault."""

    where: str
    figures: OomFigures
    location: str | None = None
    is_capped: bool = False
    view: ProcessView | None = None
    log: FailureContext | None = None
    trace: DeviceTrace | None = None

    @property
    def fills_the_device(self) -> bool:
        capacity = self.figures.capacity
        return bool(capacity and (self.figures.requested or 0) >= _WHOLE_DEVICE_SHARE * capacity)

    @property
    def had_small_share(self) -> bool:
        """Whether others must have held most of the card. A snapshot shows only what its own process could have."""
        return self.trace is not None and (self.figures.capacity or 0) < _SMALLEST_CARD_BYTES

    @property
    def had_room(self) -> bool:
        return 0 < (self.figures.requested or 0) <= (self.figures.free or 0)

    @property
    def should_have_fitted(self) -> bool:
        capacity = self.figures.capacity
        return bool(capacity and self.had_room and (self.figures.free or 0) >= _MOSTLY_FREE_SHARE * capacity)

    @property
    def was_pinning(self) -> bool:
        death = self.view.death if self.view else None
        return bool(death and death.failure and death.failure.was_pinning)

    @property
    def unused_bytes(self) -> int:
        """What the allocator had reserved, and no tensor or CUDA graph used."""
        allocated, reserved = self.figures.allocated, self.figures.reserved
        return (
            max(0, reserved - allocated - (self.figures.graph_pools or 0)) if reserved and allocated is not None else 0
        )
