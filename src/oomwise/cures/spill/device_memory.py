"""Reads how full a device is that the job already uses, and has its allocator waste less."""

import functools
from typing import Any, NamedTuple

import torch

from oomwise._base.devices import SIMULATED
from oomwise._base.patching import Patches
from oomwise._torch import interception, private_api
from oomwise.probe import accelerators

_KINDS = (SIMULATED, "cuda")


class Counters(NamedTuple):
    allocated_bytes: int
    peak_bytes: int
    reserved_bytes: int
    retries: int


def _backend_of(device: str) -> tuple[Any, int]:
    kind, _, index = device.partition(":")
    return accelerators.built_backends().get(kind), int(index)


def is_in_use(device: str) -> bool:
    return device.startswith(_KINDS) and _backend_of(device)[0] is not None


def read_counters(device: str) -> Counters:
    backend, index = _backend_of(device)
    stats = backend.memory_stats_as_nested_dict(index)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    retries = stats["num_alloc_retries"] + stats["num_ooms"]
    return Counters(allocated["current"], allocated["peak"], reserved["current"], retries)


def devices_in_use() -> set[str]:
    backends = ((kind, one) for kind, one in accelerators.built_backends().items() if kind in _KINDS)
    devices = (
        f"{kind}:{index}" for kind, one in backends if one.is_initialized() for index in range(one.device_count())
    )
    return {device for device in devices if read_counters(device).reserved_bytes}


def limit_bytes(device: str, reserved_bytes: int) -> int:
    """Returns the most that this process could have now, beside other processes and under its own fraction."""
    backend, index = _backend_of(device)
    if device.startswith(SIMULATED):
        return int(backend.allocator.allowed or backend.capacity_bytes)
    free_bytes, total_bytes = backend.mem_get_info(index)
    return int(min(reserved_bytes + free_bytes, total_bytes * backend.get_per_process_memory_fraction(index)))


def expand_segments(patches: Patches) -> None:
    """Turns expandable segments on for a while. Or a small gradient may pin the large block that an activation left."""
    if accelerators.simulated.device is not None:
        accelerators.simulated.device.expand_segments(patches)
    elif private_api.has_started_cuda() and _has_virtual_memory():
        interception.expand_cuda_segments(patches)


@functools.cache
def _has_virtual_memory() -> bool:
    """Tries it, since PyTorch does not ask the driver. vGPUs and some Jetsons have none."""
    # A new stream has no cached block, so it needs a segment.
    with Patches() as patches, private_api.no_torch_function(), private_api.no_torch_dispatch():
        interception.expand_cuda_segments(patches)
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.empty(1, device="cuda")
        except RuntimeError as error:
            return isinstance(error, torch.cuda.OutOfMemoryError)
    return True
