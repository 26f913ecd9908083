"""Under `oomwise fix`: fails as a GPU would where a tensor that was moved to the host meets one on the device."""

import weakref
from typing import Any

import torch

from oomwise.probe.tensors import storages
from oomwise.simulate.device import SimulatedDevice
from oomwise.simulate.dispatch import ComputingMode
from oomwise.simulate.ops import Op, OpInfo, tensors_in

_TAKE_HOST_TENSORS = ("copy_", "_to_copy", "index", "index_put_", "_index_put_impl_")


class DeviceCheckingMode(ComputingMode):
    """Other tensors on the host may only seem to be there, in a job that has fallen back to the CPU."""

    def __init__(self, device: SimulatedDevice) -> None:
        super().__init__(device)
        self._from_device = weakref.WeakSet[torch.UntypedStorage]()

    def run(self, op: Op, info: OpInfo, args: Any, kwargs: Any, tensors: list[Any], is_on_device: bool) -> Any:
        on_host = (one for one in tensors if one.dim() and not self.device.holds(one))
        was_moved = any(storage in self._from_device for one in on_host for storage in storages(one))
        if was_moved and is_on_device and info.name not in _TAKE_HOST_TENSORS:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {info.name} got cuda:0 and cpu")
        result = super().run(op, info, args, kwargs, tensors, is_on_device)
        if not is_on_device and (was_moved or self.thread.is_copying_to_host):
            self._from_device.update(storage for one in tensors_in((result,)) for storage in storages(one))
        return result
