"""Logs each allocation and free of a rehearsal, so that they can be replayed for any card and batch size."""

import functools
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from oomwise.allocator.blocks import Block
from oomwise.allocator.driver import Driver
from oomwise.allocator.settings import settings_from_environment
from oomwise.allocator.tracer import TracedAllocator
from oomwise.evidence.rehearsal import EMPTY_CACHE, Rehearsal, Request
from oomwise.simulate.device import SimulatedDevice
from oomwise.simulate.fit.workspaces import USES_CUBLAS
from oomwise.simulate.ops import OpInfo

_ROLES_BY_PHASE = {
    "forward": "activations",
    "backward": "activations",
    "evaluation": "activations",
    "optimizer": "optimizer temporaries",
}


class _Allocation(NamedTuple):
    number: int
    request: Request
    block: Block


class RehearsalDevice(SimulatedDevice):
    """A simulated GPU with no limit, since `fit` asks how much is needed. It logs what each allocation is for."""

    def __init__(self, card_bytes: int, rehearsal: Rehearsal) -> None:
        super().__init__(card_bytes)
        self.rehearsal = rehearsal
        self.phase = "load"
        self.module: str | None = None
        self.is_per_sample = False

    @functools.cached_property
    def allocator(self) -> TracedAllocator:
        settings = settings_from_environment(os.environ)
        self.rehearsal.settings = str(settings)
        return TracedAllocator(settings, Driver(None), most_events=1)

    def _take_block(self, size_bytes: int) -> Any:
        rehearsal, role = self.rehearsal, _ROLES_BY_PHASE.get(self.phase, "other")
        request = Request(size_bytes, role, self.phase, rehearsal.steps + 1, self.module, self.is_per_sample)
        rehearsal.requests.append(request)
        rehearsal.events.append(len(rehearsal.requests))
        block = self.allocator.allocate(size_bytes)
        assert block is not None
        return _Allocation(len(rehearsal.requests), request, block)

    def _return_block(self, allocation: Any) -> None:
        self.rehearsal.events.append(-allocation.number)
        self.allocator.free(allocation.block)

    def empty_cache(self) -> None:
        super().empty_cache()
        self.rehearsal.events.append(EMPTY_CACHE)

    def set_fraction(self, fraction: float) -> None:
        self.rehearsal.fraction = fraction if fraction < 1 else None

    def set_role(self, tensors: Iterable[torch.Tensor | None], role: str) -> None:
        """Says what these tensors' memory is for. Such memory belongs to no module and does not grow with the batch."""
        for tensor in tensors:
            if tensor is not None and (allocation := self.allocation_of(tensor)) is not None:
                allocation.request.role, allocation.request.module, allocation.request.is_per_sample = role, None, False

    def note_feature(self, feature: str) -> None:
        """Notes something about the script that the verdict may have to mention."""
        if feature not in self.rehearsal.features:
            self.rehearsal.features.append(feature)


def _sorted_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(size for size in tensor.shape if size != 1))


class BatchScaling:
    """Tells which tensors grow with the batch: those computed from the model's inputs, except weights' gradients."""

    def __init__(self, device: RehearsalDevice) -> None:
        self._device = device
        self._weight_sorted_shapes: set[tuple[int, ...]] = set()
        self._inputs: set[tuple[int, int]] = set()

    def note_weight(self, parameter: torch.Tensor) -> None:
        if parameter.requires_grad:
            self._weight_sorted_shapes.add(_sorted_shape(parameter))

    def note_inputs(self, tensors: list[torch.Tensor]) -> None:
        """Marks a model's inputs. One that is a slice of a whole dataset does not itself grow with the batch."""
        for tensor in tensors:
            if (allocation := self._device.allocation_of(tensor)) is None or allocation.request.role == "parameters":
                continue
            self._inputs.add((allocation.number, tensor.numel()))
            if allocation.request.bytes == tensor.nbytes:
                allocation.request.is_per_sample, allocation.request.role = True, "activations"

    def _is_per_sample(self, tensor: torch.Tensor) -> bool:
        allocation = self._device.allocation_of(tensor)
        return allocation is not None and (
            allocation.request.is_per_sample or (allocation.number, tensor.numel()) in self._inputs
        )

    def sources(self, inputs: list[Any]) -> list[torch.Tensor]:
        return [tensor for tensor in inputs if self._is_per_sample(tensor)]

    def grows_with_batch(
        self, info: OpInfo, inputs: list[Any], sources: list[torch.Tensor], output: torch.Tensor
    ) -> bool:
        phase, batch_size = self._device.phase, self._device.rehearsal.batch_size
        if phase == "optimizer" or not batch_size:
            return False
        if not sources:
            return not inputs and phase != "load" and output.dim() > 1 and len(output) == batch_size > 1
        if phase != "backward" or _sorted_shape(output) not in self._weight_sorted_shapes:
            return True
        sums_over_samples = info.name in USES_CUBLAS and len(sources) > 1
        return not sums_over_samples and any(tensor.numel() == output.numel() for tensor in sources)
