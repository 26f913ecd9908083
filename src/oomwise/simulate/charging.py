"""Follows every operator, and charges what it makes on the pretended device."""

import math
import threading
from typing import Any

import torch

from oomwise._base.patching import hide_own_frames
from oomwise._torch import simulation_api
from oomwise.simulate.device import SimulatedDevice
from oomwise.simulate.ledger import Ledger
from oomwise.simulate.ops import Op, Predictor, Traits, layouts_in, tensors_in, traits_of, written_by

_CPU = torch.device("cpu")
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class _Where(threading.local):
    is_copying_to_host = False
    forward_depth = 0


class Charging(simulation_api.DispatchMode):
    """What is computed from a tensor on the device is on the device.

    Once the job has named `cuda`, it says itself where everything else goes. Until then it is taken for a job that has
    fallen back to the CPU, and what a model makes while it runs is on the device too.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger = ledger
        self.where = _Where()
        self.has_named_cuda = False
        self.predictor = Predictor()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types):
            return NotImplemented  # the subclass unwraps itself, and its parts come back here
        kwargs, traits = kwargs or {}, traits_of(op)
        if traits.is_composite:  # autograd takes these apart, but inference mode goes around it
            with self:
                return self.take_apart(op, args, kwargs)
        if traits.is_view and traits.name != "resize_":
            return op(*args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        device = kwargs.get("device")
        if device is not None and device.type == "cuda":
            kwargs["device"], self.has_named_cuda, is_on_device = _CPU, True, True
        elif self.where.is_copying_to_host or (device is not None and device.type == "meta"):
            is_on_device = False
        elif tensors:
            is_on_device = any(map(self.ledger.holds, tensors))
        else:
            is_on_device = simulation_api.is_in_backward() or (self.where.forward_depth > 0 and not self.has_named_cuda)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        try:
            return self.run(op, traits, args, kwargs, tensors, is_on_device)
        except BaseException as error:
            hide_own_frames(error)
            raise

    def take_apart(self, op: Op, args: Any, kwargs: Any) -> Any:
        return simulation_api.decompose(op, *args, **kwargs)

    def run(self, op: Op, traits: Traits, args: Any, kwargs: Any, tensors: list[Any], is_on_device: bool) -> Any:
        raise NotImplementedError

    def charge_result(self, traits: Traits, args: Any, kwargs: Any, result: Any) -> None:
        """Writing into a tensor does not move it, but may have resized it."""
        written = written_by(traits, args, kwargs) if traits.written else []
        for tensor in written:
            if self.ledger.holds(tensor):
                self.ledger.charge(tensor)
        written_ids = set(map(id, written))
        for tensor in tensors_in((result,)):
            if id(tensor) not in written_ids:
                self.ledger.charge(tensor)


class Computing(Charging):
    """Runs each operator on the CPU, and then charges its results."""

    def __init__(self, device: SimulatedDevice) -> None:
        super().__init__(device)
        self._device = device

    def run(self, op: Op, traits: Traits, args: Any, kwargs: Any, tensors: list[Any], is_on_device: bool) -> Any:
        if not is_on_device:
            return op(*args, **kwargs)
        if not (traits.written or any(tensor.is_nested for tensor in tensors)) and could_outgrow(
            args, tensors, self._device.capacity_bytes
        ):
            self._refuse_early(op, args, kwargs)
        result = op(*args, **kwargs)
        self.charge_result(traits, args, kwargs, result)
        return result

    def _refuse_early(self, op: Op, args: Any, kwargs: Any) -> None:
        """A result that is too large for the device may be too large for the host as well."""
        try:
            sizes = [layout.bytes for layout in layouts_in(self.predictor.predict(op, args, kwargs))]
        except Exception:  # no shape rule, or bad arguments, which the real kernel will report
            return
        if max(sizes, default=0) > self._device.room_bytes():
            self._device.open_temporary(max(sizes))


def could_outgrow(args: Any, tensors: list[Any], size_bytes: int) -> bool:
    """A cheap upper bound on a result, as if every dimension and every listed size multiplied."""
    elements = math.prod({tensor.shape: tensor.numel() or 1 for tensor in tensors}.values())
    for value in args:
        if type(value) is list and value and type(value[0]) is int:
            elements *= math.prod(max(1, size) for size in value)
    return elements * 8 > size_bytes
