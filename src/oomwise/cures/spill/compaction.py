"""Packs the gradients together. They are made one by one in the holes that activations leave, and pin those blocks."""

import contextlib
from collections.abc import Iterable

import torch

from oomwise._torch import private_api
from oomwise.cures.recovery import empty_device_caches
from oomwise.cures.spill import transfer
from oomwise.cures.spill.saved_tensors import SMALLEST_SPILLED_BYTES
from oomwise.probe import accelerators
from oomwise.probe.models import modules_under


def _is_movable(gradient: torch.Tensor, device: str) -> bool:
    """Whether nothing but its weight holds it, as a bucket of DDP's or a running operator would."""
    if not transfer.is_plain(gradient) or private_api.is_held_in_cpp(gradient, by=1):
        return False
    storage = gradient.untyped_storage()
    is_there = accelerators.device_of(storage) == device and storage.nbytes() >= SMALLEST_SPILLED_BYTES
    return is_there and transfer.has_no_other_user([gradient])


def compact_gradients(models: Iterable[torch.nn.Module], device: str, room_bytes: int) -> bool:
    """Takes the gradients to the host and back, around a free block of `room_bytes` if that can be had.

    If they do not fit again even without that block, it drops them all and returns False.
    """
    weights = {id(one): one for one in private_api.own_parameters(*modules_under(*models)) if one.is_leaf}.values()
    gradients = [one.grad for one in weights if one.grad is not None and _is_movable(one.grad, device)]
    if not gradients:
        return True
    place, away = gradients[0].untyped_storage().device, list[tuple[transfer.Spilled, torch.Tensor]]()
    transfer.wait_for_all_streams(place)
    with contextlib.suppress(transfer.HostIsFull, ImportError):
        for gradient in sorted(gradients, key=torch.Tensor.numel):
            away.append((transfer.Spilled([gradient]), gradient))
    empty_device_caches()
    for kept_bytes in (room_bytes, 0):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            _bring_back(away, transfer.empty_on_device(kept_bytes, place))
    for weight in weights if away else ():
        weight.grad = None
    return not away


def _bring_back(away: list[tuple[transfer.Spilled, torch.Tensor]], _kept_free: torch.Tensor) -> None:
    while away:
        spilled, gradient = away[-1]
        spilled.bring_back([gradient])
        away.pop()
