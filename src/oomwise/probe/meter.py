"""Reads every device of the process at once, within a budget of time."""

import time
from collections.abc import Callable

import torch

from oomwise._base.devices import HOST
from oomwise._base.fault_barrier import FaultBarrier
from oomwise.evidence.records import Level, Levels
from oomwise.probe import accelerators
from oomwise.probe.host_memory import HostMemory

_HEAP_SHARE_OF_TIME = 0.005
_HEAP_CREDIT_S = 0.05
_HEAP_CREDIT_FOR_EVENTS_S = 2.0
_STEPS_ALL_THOROUGH = 100
_THOROUGH_GAP_S = 0.05


def raise_peaks(peaks: Levels, levels: Levels) -> bool:
    """Raise `peaks` to `levels`, in place. Returns whether any rose."""
    rose = False
    for device, level in levels.items():
        old = peaks.get(device)
        if old is None:
            peaks[device], rose = level, True
        elif (level[0] or 0) > (old[0] or 0) or (level[1] or 0) > (old[1] or 0):
            allocated, reserved = max(level[0] or 0, old[0] or 0), max(level[1] or 0, old[1] or 0)
            peaks[device], rose = Level(allocated or None, reserved or None), True
    return rose


class Meter:
    def __init__(self, write: Callable[[object], None]) -> None:
        self.host = HostMemory()
        self.thorough = self._reads_heap = True
        self._write = write
        self._began = self._thorough_at = time.perf_counter()
        self._planned = 0
        self._devices_in_use = 0
        self._accelerators: dict[str, tuple[accelerators.Accelerator, FaultBarrier]] = {}
        self._backends: dict[str, object] = {}
        self._find_backends()

    def _find_backends(self) -> None:
        for kind, backend in accelerators.built_backends().items():
            if self._backends.get(kind) is not backend:
                self._backends[kind] = backend
                self._add(kind, accelerators.CachingAllocator(kind, backend, self._write))

    def _add(self, kind: str, reader: accelerators.Accelerator) -> None:
        self._accelerators[kind] = reader, FaultBarrier(f"reading {kind} memory")

    def note_device(self, device: str) -> None:
        if device.startswith("mps") and "mps" not in self._accelerators:
            self._add("mps", accelerators.Mps(torch.mps, self._write))

    def plan_step(self) -> None:
        """Decide once per step whether it gets every reading, so that its readings compare. Few short steps can."""
        now = time.perf_counter()
        self._planned += 1
        is_due = self._planned <= _STEPS_ALL_THOROUGH or now - self._thorough_at >= _THOROUGH_GAP_S
        self.thorough = is_due
        if is_due:
            self._thorough_at = now
            self._reads_heap = self._can_afford_heap(_HEAP_CREDIT_S)

    def _can_afford_heap(self, credit_s: float) -> bool:
        return self.host.heap_reading_s < credit_s + (time.perf_counter() - self._began) * _HEAP_SHARE_OF_TIME

    def insist(self) -> None:
        """This step is out of the ordinary, and is worth every reading."""
        self.thorough = self._reads_heap = True

    def may_have_moved(self) -> bool:
        """A quick look that tells whether a reading would show anything new."""
        return self.thorough or bool(self._devices_in_use) or self.host.has_grown()

    def read(self, rescan: bool = False) -> tuple[Levels, Levels]:
        """The levels now, and the highest since the last reading. `rescan` spares no cost and finds new devices."""
        if rescan:
            self._find_backends()
        wants_heap = rescan or (self.thorough and self._reads_heap)
        level, peak = self.host.read(wants_heap and self._can_afford_heap(_HEAP_CREDIT_FOR_EVENTS_S))
        levels, peaks = {HOST: level}, {HOST: peak}
        for reader, shield in self._accelerators.values():
            if shield.is_on:
                with shield:
                    for device, level, peak in reader.read(rescan):
                        levels[device], peaks[device] = level, peak
        self._devices_in_use = len(levels) - 1
        return levels, peaks
