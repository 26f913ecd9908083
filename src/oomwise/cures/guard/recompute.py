"""Runs a loss with only a window of its activations in memory, whatever the model looks like.

The forward pass keeps none. When the backward pass asks for one, the forward pass is run again as far as that tensor,
keeping the window that ends there. With W windows, activations take 1/W of the memory, for about (W + 1) / 2 more
forward passes.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from oomwise._torch import private_api
from oomwise.cures.guard.work import CannotRecompute, CannotRetry

# One node of the graph saves several tensors, and asks for them in rising order.
_MOST_SAVED_BY_A_NODE = 16
_SAMPLES_PER_DIMENSION = 3
_MAY_BE_UNWRITTEN = (torch.uint8, torch.uint64)
_DIFFERS = "a second forward pass gave other values than the first, so activations cannot be recomputed"


class _Slot:
    """Stands in the graph for one saved tensor, and ends with the node that saved it."""

    __slots__ = ("__weakref__", "index", "is_used", "sample", "tensor")

    def __init__(self, index: int, sample: torch.Tensor | None, tensor: torch.Tensor | None) -> None:
        self.index, self.sample, self.tensor = index, sample, tensor
        self.is_used = False


class _WindowIsFull(Exception):
    pass


class Recomputation:
    """`rerun` runs the forward pass again from the same state. `resident` tensors, such as weights, are not dropped."""

    def __init__(self, windows: int, rerun: Callable[[], object], resident: list[Any]) -> None:
        self._windows, self._rerun = windows, rerun
        self._resident = {_storage_key(one) for one in resident if one is not None}
        self._slots: list[weakref.ref[_Slot]] = []
        self._sizes_bytes: list[int] = []

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: torch.Tensor) -> _Slot:
        key = _storage_key(tensor)
        is_kept = key is None or key in self._resident or tensor.dim() == 0
        index, plain = len(self._slots), tensor.detach()
        slot = _Slot(index, None, plain) if is_kept else _Slot(index, _sample(plain), None)
        self._slots.append(weakref.ref(slot))
        self._sizes_bytes.append(0 if is_kept else min(tensor.nbytes, tensor.untyped_storage().nbytes()))
        return slot

    def _unpack(self, slot: _Slot) -> torch.Tensor:
        if slot.tensor is None:
            self._fill(self._window_for(slot))
        slot.is_used = True
        assert slot.tensor is not None
        return slot.tensor

    def _window_for(self, wanted: _Slot) -> dict[int, _Slot]:
        """Returns the slots to recompute along with this one: those that the backward pass will ask for next."""
        dropped = [slot for reference in self._slots if (slot := reference()) and slot.sample is not None]
        end = wanted.index + _MOST_SAVED_BY_A_NODE
        for slot in dropped:
            if slot.index > end:  # on a branch that the loss does not depend on
                slot.tensor = None
        missing = [slot for slot in dropped if slot.tensor is None and slot.index <= end]
        window, room_bytes = {}, sum(self._sizes_bytes) / self._windows
        for slot in reversed(missing):
            if slot.index < wanted.index and room_bytes <= self._sizes_bytes[slot.index] / 2:
                break
            if slot is wanted or not slot.is_used:
                window[slot.index] = slot
                room_bytes -= self._sizes_bytes[slot.index]
        return window

    def _fill(self, window: dict[int, _Slot]) -> None:
        last, count = max(window), 0
        samples: dict[int, torch.Tensor] = {}

        def keep(tensor: torch.Tensor) -> None:
            nonlocal count
            if count in window:
                window[count].tensor, samples[count] = tensor.detach(), _sample(tensor.detach())
            count += 1
            if count > last:
                raise _WindowIsFull

        try:
            with contextlib.suppress(_WindowIsFull), torch.enable_grad(), saved_tensors_hooks(keep, _refuse):
                self._rerun()
            if not all(_agree(slot.sample, samples.get(index)) for index, slot in window.items()):
                raise CannotRetry(_DIFFERS)
        finally:
            window.clear()  # any graph that the step has kept from this pass keeps `keep` alive


def _refuse(_: Any) -> torch.Tensor:
    raise CannotRecompute("the loss function computes gradients itself, so its activations cannot be recomputed")


def _storage_key(tensor: torch.Tensor) -> int | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return private_api.storage_key_of(tensor) if is_plain and not tensor.is_nested else None


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a few evenly spaced elements, by which a recomputed tensor can be compared with the original."""
    steps = tuple(slice(None, None, max(1, -(-size // _SAMPLES_PER_DIMENSION))) for size in tensor.shape)
    return tensor[steps].clone()


def _agree(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """Whether two samples are equal up to rounding. State that could not be put back would make them differ."""
    if first is None or second is None or first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.is_floating_point():
        # Some of an RNN kernel's workspace is never written, nor is flash attention's seed when it has no dropout.
        return first.is_complex() or first.dtype in _MAY_BE_UNWRITTEN or torch.equal(first, second)
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps)
    first, second = first.float().nan_to_num(0, 0, 0), second.float().nan_to_num(0, 0, 0)
    return not first.numel() or bool((first - second).abs().max() <= tolerance * first.abs().max())


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Turns `torch.compile` off in a block: a compiled graph saves all activations at once, and hides its dropout."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
        return stance
    return contextlib.nullcontext()
