"""Reads which processes use each NVIDIA GPU. It asks NVML, which does not create a CUDA context."""

import contextlib
from collections.abc import Collection
from typing import Any

from oomwise.evidence.records import GpuUse


class GpuWatcher:
    def __init__(self) -> None:
        self._handles: list[Any] = []
        with contextlib.suppress(Exception):  # no driver, or a clashing pynvml: the host is still sampled
            import pynvml  # slow to import, so not before the job has started

            self._nvml = pynvml
            pynvml.nvmlInit()
            self._handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]

    def read(self, job_pids: Collection[int]) -> list[GpuUse]:
        uses = []
        for handle in self._handles:
            with contextlib.suppress(self._nvml.NVMLError):
                uses.append(self._read_one(handle, job_pids))
        return uses

    def _read_one(self, handle: Any, job_pids: Collection[int]) -> GpuUse:
        memory = self._nvml.nvmlDeviceGetMemoryInfo(handle)
        users = self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        own = [user.usedGpuMemory for user in users if user.pid in job_pids]
        # In a container NVML gives the host's pids. Unless one matches ours, the job cannot be told from others.
        known = bool(own) and None not in own
        others = [user.pid for user in users if user.pid not in job_pids] if known else []
        uuid = self._nvml.nvmlDeviceGetUUID(handle)
        uuid = uuid.decode() if isinstance(uuid, bytes) else uuid
        return GpuUse(uuid.removeprefix("GPU-"), memory.total, memory.used, sum(own) if known else None, others)
