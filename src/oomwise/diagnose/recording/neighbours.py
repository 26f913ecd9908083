"""Tells how much of a GPU was held outside the job when an allocation failed."""

from oomwise.diagnose.policy import LARGE_CONTEXT_BYTES
from oomwise.evidence.records import Device, Failure, GpuUse, Sample


def gpu_use_at(failure: Failure, device: Device, samples: list[Sample]) -> GpuUse | None:
    """Returns the driver's reading nearest to the failure, of those in which it lists the job."""
    readings = (
        (abs(sample.time - failure.time) if failure.time else 0.0, gpu)
        for sample in reversed(samples)
        for gpu in sample.gpus
        if gpu.uuid == device.uuid and gpu.by_job is not None
    )
    return min(readings, key=lambda reading: reading[0], default=(0.0, None))[1]


def outside_allocator_bytes(failure: Failure, device: Device) -> int | None:
    """Returns what was neither free nor reserved by PyTorch in this process. Nobody else can have held more."""
    if device.capacity is None or failure.free is None or failure.reserved is None:
        return None
    return max(0, device.capacity - failure.free - failure.reserved)


def held_by_others(failure: Failure, device: Device, samples: list[Sample]) -> int | None:
    """Counts all that is not the job's, listed or not: the driver does not list processes in other containers."""
    if device.is_integrated:  # the host's own use and its page cache look like another process
        return None
    outside_bytes, gpu = outside_allocator_bytes(failure, device), gpu_use_at(failure, device, samples)
    if gpu is None:
        return max(0, (outside_bytes or 0) - LARGE_CONTEXT_BYTES) or None
    # NVML counts the driver's own reserve as used, and CUDA leaves it out of the total.
    others_bytes = gpu.used - (gpu.by_job or 0) - max(0, gpu.capacity - (device.capacity or gpu.capacity))
    return max(0, others_bytes if outside_bytes is None else min(others_bytes, outside_bytes)) or None
