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
            for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
                self._handles += self._mig_slices(card) or [card]

    def _mig_slices(self, card: Any) -> list[Any]:
        """Under MIG only a slice gives its memory. The whole card needs privileges, and would count other slices."""
        slices = []
        with contextlib.suppress(self._nvml.NVMLError):
            for index in range(self._nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with contextlib.suppress(self._nvml.NVMLError):  # not every index has a slice
                    slices.append(self._nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
        return slices

    def read(self, job_pids: Collection[int]) -> list[GpuUse]:
        uses = []
        for handle in self._handles:
            with contextlib.suppress(self._nvml.NVMLError):
                uses.append(self._read_one(handle, job_pids))
        return uses

    def _read_one(self, handle: Any, job_pids: Collection[int]) -> GpuUse:
        # The job allocates between two calls. Reading on both sides keeps that from looking like someone else's.
        before = self._nvml.nvmlDeviceGetMemoryInfo(handle)
        users = self._users(handle)
        used_bytes = min(before.used, self._nvml.nvmlDeviceGetMemoryInfo(handle).used)
        own = [size_bytes for pid, size_bytes in users.items() if pid in job_pids]
        # In a container NVML may give the host's pids. Unless one matches ours, the job cannot be told from others.
        known = bool(own) and None not in own
        others = [pid for pid in users if pid not in job_pids] if known else []
        uuid = self._nvml.nvmlDeviceGetUUID(handle)
        uuid = (uuid.decode() if isinstance(uuid, bytes) else uuid).removeprefix("GPU-").removeprefix("MIG-")
        return GpuUse(uuid, before.total, used_bytes, sum(own) if known else None, others)

    def _users(self, handle: Any) -> dict[int, Any]:
        """Returns each process's bytes, or None. One that both computes and renders is in both lists, in full."""
        users = []
        with contextlib.suppress(self._nvml.NVMLError):
            users += self._nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
        users += self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return {user.pid: user.usedGpuMemory for user in users}
