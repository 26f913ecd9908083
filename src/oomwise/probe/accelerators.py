"""One thin reader per kind of accelerator. None of them initialises a device or resets a counter."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from oomwise._base.devices import SIMULATED
from oomwise.evidence.records import Device, Level

Reading = tuple[str, Level, Level]


class _Simulated:
    """The simulated GPU, while it is on. It has the counters of `torch.cuda`, and says which storages it holds."""

    device: Any = None


simulated = _Simulated()


def device_of(storage: torch.UntypedStorage) -> str:
    is_simulated = simulated.device is not None and simulated.device.holds_storage(storage)
    return f"{SIMULATED}:0" if is_simulated else str(storage.device)


class Accelerator(Protocol):
    def read(self, rescan: bool) -> Iterator[Reading]:
        """For each device in use: its name, its level, and the highest level known since the last reading."""


class CachingAllocator:
    """CUDA, ROCm and XPU. A peak is exact whenever it sets a record, which every peak that matters does."""

    def __init__(self, kind: str, backend: Any, announce: Callable[[Device], object]) -> None:
        self._kind = kind
        self._backend = backend
        self._announce = announce
        self._records: dict[int, tuple[int, int]] = {}

    def read(self, rescan: bool) -> Iterator[Reading]:
        if not self._backend.is_initialized():
            return
        for index in range(self._backend.device_count()) if rescan or not self._records else list(self._records):
            stats = self._backend.memory_stats_as_nested_dict(index)
            if not stats:
                continue
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            if index not in self._records:
                if not reserved["peak"]:
                    continue
                self._announce(self._describe(index))
            # A record that fell was reset by the job, so the new one also dates from after our last reading.
            old_allocated, old_reserved = self._records.get(index, (0, 0))
            self._records[index] = (allocated["peak"], reserved["peak"])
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
    """Apple's counters start the allocator when read, so this is made only once a model lives there."""

    def __init__(self, backend: Any, announce: Callable[[Device], object]) -> None:
        self._backend = backend
        capacity = getattr(backend, "recommended_max_memory", None)
        announce(Device("mps:0", "mps", capacity() if capacity else None))

    def read(self, rescan: bool) -> Iterator[Reading]:
        level = Level(self._backend.current_allocated_memory(), self._backend.driver_allocated_memory())
        yield "mps:0", level, level


def built_backends() -> dict[str, Any]:
    """The caching allocators that this build of torch has, or the simulated one in their place."""
    if simulated.device is not None:
        return {SIMULATED: simulated.device}
    versions = {"cuda": torch.version.cuda or torch.version.hip, "xpu": getattr(torch.version, "xpu", None)}
    return {kind: getattr(torch, kind) for kind, version in versions.items() if version}
