"""Reads the memory counters and snapshots of accelerators, without initialising a device or resetting a counter."""

import contextlib
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomwise._base.devices import SIMULATED
from oomwise._torch import private_api
from oomwise.evidence.records import Device, Level

Reading = tuple[str, Level, Level]
_UNTHROTTLED_SNAPSHOTS = 3
_SNAPSHOT_GAP_S = 600.0


class _Simulated:
    """Holds the simulated GPU while it is on, so that the probe can read it without importing the simulator."""

    device: Any = None


simulated = _Simulated()


def device_of(storage: torch.UntypedStorage) -> str:
    is_simulated = simulated.device is not None and simulated.device.holds_storage(storage)
    return f"{SIMULATED}:0" if is_simulated else str(storage.device)


class CachingAllocator:
    """Reads PyTorch's caching allocator on CUDA, ROCm or XPU. A peak is exact whenever it is the highest so far."""

    def __init__(self, kind: str, backend: Any, write: Callable[[Device], object]) -> None:
        self._kind = kind
        self._backend = backend
        self._write = write
        self._peaks: dict[int, tuple[int, int]] = {}

    def read(self, rescan: bool) -> Iterator[Reading]:
        """Yields each used device's name, level and peak since the last reading. `rescan` looks for new devices."""
        if not self._backend.is_initialized():
            return
        for index in range(self._backend.device_count()) if rescan or not self._peaks else list(self._peaks):
            stats = self._backend.memory_stats_as_nested_dict(index)
            if not stats:
                continue
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            if index not in self._peaks:
                if not reserved["peak"]:
                    continue
                self._write(self._describe(index))
            # A peak that changed dates from after the last reading, even one that fell because the job reset it.
            old_allocated, old_reserved = self._peaks.get(index, (0, 0))
            self._peaks[index] = (allocated["peak"], reserved["peak"])
            peak = Level(
                allocated["current" if allocated["peak"] == old_allocated else "peak"],
                reserved["current" if reserved["peak"] == old_reserved else "peak"],
            )
            yield f"{self._kind}:{index}", Level(allocated["current"], reserved["current"]), peak

    def _describe(self, index: int) -> Device:
        properties = self._backend.get_device_properties(index)
        backend = "hip" if self._kind == "cuda" and torch.version.hip else self._kind
        uuid = getattr(properties, "uuid", None)
        return Device(f"{self._kind}:{index}", backend, properties.total_memory, uuid and str(uuid))


class Mps:
    """Reads Apple's GPU. Reading starts its allocator, so make this only once a model is there."""

    def __init__(self, backend: Any, write: Callable[[Device], object]) -> None:
        self._backend = backend
        capacity = getattr(backend, "recommended_max_memory", None)
        write(Device("mps:0", "mps", capacity() if capacity else None))

    def read(self, rescan: bool) -> Iterator[Reading]:
        level = Level(self._backend.current_allocated_memory(), self._backend.driver_allocated_memory())
        yield "mps:0", level, level


def built_backends() -> dict[str, Any]:
    """Returns the modules, such as `torch.cuda`, that this build of torch supports, or else the simulated GPU."""
    if simulated.device is not None:
        return {SIMULATED: simulated.device}
    versions = {"cuda": torch.version.cuda or torch.version.hip, "xpu": getattr(torch.version, "xpu", None)}
    return {kind: getattr(torch, kind) for kind, version in versions.items() if version}


class SnapshotSaver:
    """Saves allocator snapshots beside the recording, sparingly: a job that catches its OOMs can have thousands."""

    def __init__(self, stem: str) -> None:
        self._stem = stem
        self._count = 0
        self._saved_at = 0.0

    def save(self, kind: str, always: bool = False) -> str | None:
        """Returns the name of the file, or None if no snapshot was saved."""
        backend = built_backends().get(kind)
        is_too_soon = self._count >= _UNTHROTTLED_SNAPSHOTS and time.monotonic() - self._saved_at < _SNAPSHOT_GAP_S
        if backend is None or not backend.is_initialized() or (is_too_soon and not always):
            return None
        snapshot = private_api.allocator_snapshot(backend)
        if snapshot is None:
            return None
        self._count, self._saved_at = self._count + 1, time.monotonic()
        path = f"{self._stem}-{kind}-{self._count}.snapshot.pickle"
        with contextlib.suppress(OSError), open(path, "xb") as file:
            pickle.dump(snapshot, file, protocol=4)  # PyTorch's viewer cannot read protocol 5
            return os.path.basename(path)
        return None
