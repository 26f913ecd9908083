"""The simulated GPU's memory: a ledger on the allocator model, with the counters of `torch.cuda`."""

import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

from oomwise._base.code_origin import is_own_file
from oomwise._base.devices import SIMULATED
from oomwise.allocator.blocks import Block
from oomwise.allocator.driver import Driver
from oomwise.allocator.settings import settings_from_environment
from oomwise.allocator.tracer import Entry, TracedAllocator
from oomwise.evidence.figures import Figures
from oomwise.probe.events import notify
from oomwise.probe.tracker import Tracker
from oomwise.probe.user_frames import frames_outward
from oomwise.simulate.ledger import Ledger
from oomwise.simulate.oom import out_of_memory

_TRACE_ENTRIES = 200_000
_MOST_STACKS = 20_000


class SimulatedDevice(Ledger):
    """It also stands in for the module `torch.cuda` towards the probe's reader."""

    def __init__(self, capacity_bytes: int) -> None:
        super().__init__()
        self.capacity_bytes = capacity_bytes
        self.memory = SimpleNamespace(_snapshot=self.snapshot)
        self.before_first_use: list[Callable[[dict[str, str]], None]] = []
        self._ooms = 0
        self._stacks: dict[tuple[tuple[CodeType, int], ...], list[Entry]] = {}

    @functools.cached_property
    def allocator(self) -> TracedAllocator:
        """Made at first use, as CUDA's is, since scripts set its options at their top."""
        environment = dict(os.environ)
        for adjust in self.before_first_use:
            adjust(environment)
        return TracedAllocator(settings_from_environment(environment), Driver(self.capacity_bytes), _TRACE_ENTRIES)

    def _open(self, size_bytes: int) -> Block:
        allocator = self.allocator
        allocator.frames = self._stack()
        block = allocator.allocate(size_bytes)
        if block is None:
            raise self._refusal(allocator.figures_of_refusal(size_bytes))
        return block

    def _close(self, charge: Block) -> None:
        self.allocator.free(charge)

    def _stack(self) -> list[Entry]:
        frames = list(frames_outward(sys._getframe(2)))
        key = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        if key not in self._stacks:
            if len(self._stacks) >= _MOST_STACKS:
                self._stacks.clear()
            places = ((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in frames)
            self._stacks[key] = [_frame_entry(*place) for place in places if not is_own_file(place[0])]
        return self._stacks[key]

    def _refusal(self, figures: Figures) -> RuntimeError:
        self._ooms += 1
        allowed_bytes = figures.allowed or self.capacity_bytes
        notify(Tracker.device_exhausted, f"{SIMULATED}:0", figures.requested, allowed_bytes, figures.free)
        return out_of_memory(figures, self.index)

    def room_bytes(self) -> int:
        self.settle()
        return self.capacity_bytes - self.allocator.allocated

    def empty_cache(self) -> None:
        with self.lock:
            self.settle()
            self.allocator.frames = self._stack()
            self.allocator.empty_cache()

    def set_fraction(self, fraction: float) -> None:
        self.allocator.allowed = int(fraction * self.capacity_bytes) if fraction < 1 else None

    def reset_peaks(self) -> None:
        self.settle()
        allocator = self.allocator
        allocator.peak_allocated, allocator.driver.peak_reserved = allocator.allocated, allocator.driver.reserved

    def snapshot(self) -> Entry:
        with self.lock:
            self.settle()
            return self.allocator.snapshot() | {SIMULATED: True}

    def is_initialized(self) -> bool:
        return "allocator" in vars(self)

    def device_count(self) -> int:
        return 1

    def get_device_properties(self, _: object = None) -> Any:
        return SimpleNamespace(total_memory=self.capacity_bytes)

    def memory_stats_as_nested_dict(self, _: object = None) -> dict[str, Any]:
        self.settle()
        allocator, driver = self.allocator, self.allocator.driver
        allocated = {"all": {"current": allocator.allocated, "peak": allocator.peak_allocated}}
        return {
            "allocated_bytes": allocated,
            "active_bytes": allocated,
            "reserved_bytes": {"all": {"current": driver.reserved, "peak": driver.peak_reserved}},
            "num_alloc_retries": allocator.retries,
            "num_ooms": self._ooms,
            "num_device_alloc": driver.reservations,
            "num_device_free": driver.releases,
        }


@functools.lru_cache(maxsize=_MOST_STACKS)
def _frame_entry(filename: str, line: int | None, name: str) -> Entry:
    return {"filename": filename, "line": line or 0, "name": name}
