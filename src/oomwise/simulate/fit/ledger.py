"""Writes down each request and free of a rehearsal, so that they can be replayed on any card and batch size."""

import functools
import os
from typing import Any, NamedTuple

from oomwise.allocator.blocks import Block
from oomwise.allocator.driver import Driver
from oomwise.allocator.settings import settings_from_environment
from oomwise.allocator.tracer import TracedAllocator
from oomwise.evidence.rehearsal import EMPTY_CACHE, Rehearsal, Request
from oomwise.simulate.device import SimulatedDevice

_ROLES_BY_PHASE = {
    "forward": "activations",
    "backward": "activations",
    "evaluation": "activations",
    "optimizer": "optimizer temporaries",
}


class Entry(NamedTuple):
    number: int
    request: Request
    block: Block


class RehearsalLedger(SimulatedDevice):
    """It never refuses: `fit` wants to know how much is needed. The allocator serves the script's own counters."""

    def __init__(self, card_bytes: int, rehearsal: Rehearsal) -> None:
        super().__init__(card_bytes)
        self.rehearsal = rehearsal
        self.phase = "load"
        self.module: str | None = None
        self.is_per_sample = False

    @functools.cached_property
    def allocator(self) -> TracedAllocator:
        settings = settings_from_environment(os.environ)
        self.rehearsal.settings = str(settings)
        return TracedAllocator(settings, Driver(None), most_events=1)

    def _open(self, size_bytes: int) -> Any:
        rehearsal, role = self.rehearsal, _ROLES_BY_PHASE.get(self.phase, "other")
        request = Request(size_bytes, role, self.phase, rehearsal.steps + 1, self.module, self.is_per_sample)
        rehearsal.requests.append(request)
        rehearsal.events.append(len(rehearsal.requests))
        block = self.allocator.allocate(size_bytes)
        assert block is not None
        return Entry(len(rehearsal.requests), request, block)

    def _close(self, charge: Any) -> None:
        self.rehearsal.events.append(-charge.number)
        self.allocator.free(charge.block)

    def allocated_bytes(self) -> int:
        self.settle()
        return self.allocator.allocated

    def empty_cache(self) -> None:
        super().empty_cache()
        self.rehearsal.events.append(EMPTY_CACHE)

    def set_fraction(self, fraction: float) -> None:
        self.rehearsal.fraction = fraction if fraction < 1 else None

    def note_feature(self, feature: str) -> None:
        if feature not in self.rehearsal.features:
            self.rehearsal.features.append(feature)
