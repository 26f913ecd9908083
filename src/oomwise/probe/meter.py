"""Reads the memory of the host and of every device in use, within a budget of time."""

import time
from collections.abc import Callable

import torch

from oomwise._base.devices import HOST
from oomwise._base.fault_barrier import FaultBarrier
from oomwise.evidence.records import Device, Level, Levels
from oomwise.probe import accelerators
from oomwise.probe.host_memory import HostMemory

Reader = accelerators.CachingAllocator | accelerators.Mps

_HEAP_SHARE_OF_TIME = 0.005
_HEAP_CREDIT_S = 0.05
_HEAP_CREDIT_FOR_EVENTS_S = 2.0
_STEPS_ALL_READ_IN_FULL = 100
_FULL_READING_GAP_S = 0.1


def update_peaks(peaks: Levels, levels: Levels) -> bool:
    """Raises `peaks` to `levels`, in place. Returns whether any rose."""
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
        self.is_read_in_full = self._reads_heap = True
        self._write = write
        self._began_at = self.full_reading_due_at = time.perf_counter()
        self._steps = 0
        self.devices_in_use = 0
        self.capacities: dict[str, int] = {}
        self._accelerators: dict[str, tuple[Reader, FaultBarrier]] = {}
        self._backends: dict[str, object] = {}
        self._find_backends()

    def _find_backends(self) -> None:
        for kind, backend in accelerators.built_backends().items():
            if self._backends.get(kind) is not backend:
                self._backends[kind] = backend
                self._add(kind, accelerators.CachingAllocator(kind, backend, self._found))

    def _add(self, kind: str, reader: Reader) -> None:
        self._accelerators[kind] = reader, FaultBarrier(f"reading {kind} memory")

    def _found(self, device: Device) -> None:
        self.capacities[device.name] = device.capacity or 0
        self._write(device)

    def note_device(self, device: str) -> None:
        if device.startswith("mps") and "mps" not in self._accelerators:
            self._add("mps", accelerators.Mps(torch.mps, self._found))

    def plan_step(self) -> None:
        """Decides whether the next step gets every reading. Of very short steps, only a few can."""
        now = time.perf_counter()
        self._steps += 1
        self.is_read_in_full = self._steps <= _STEPS_ALL_READ_IN_FULL or now >= self.full_reading_due_at
        if self.is_read_in_full:
            self.full_reading_due_at = now + _FULL_READING_GAP_S
            self._reads_heap = self._can_afford_heap(_HEAP_CREDIT_S)

    def _can_afford_heap(self, credit_s: float) -> bool:
        return self.host.heap_reading_s < credit_s + (time.perf_counter() - self._began_at) * _HEAP_SHARE_OF_TIME

    def read_in_full(self) -> None:
        """Gives the current step every reading, because it is unusual."""
        self.is_read_in_full = self._reads_heap = True

    def may_have_changed(self) -> bool:
        """Returns, cheaply, whether a reading could show anything new."""
        return self.is_read_in_full or bool(self.devices_in_use) or self.host.has_grown()

    def read(self, rescan: bool = False) -> tuple[Levels, Levels]:
        """Returns the levels now, and the peaks since the last reading. `rescan` is slower, and finds new devices."""
        if rescan:
            self._find_backends()
        wants_heap = rescan or (self.is_read_in_full and self._reads_heap)
        level, peak = self.host.read(wants_heap and self._can_afford_heap(_HEAP_CREDIT_FOR_EVENTS_S))
        levels, peaks = {HOST: level}, {HOST: peak}
        for reader, barrier in self._accelerators.values():
            if barrier.is_on:
                with barrier:
                    for device, level, peak in reader.read(rescan):
                        levels[device], peaks[device] = level, peak
        self.devices_in_use = len(levels) - 1
        return levels, peaks
