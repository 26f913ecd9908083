"""Spills the optimizers' state, which is idle from the start of a forward pass to the end of its backward pass."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch

from oomwise._torch import private_api, tree
from oomwise.cures.spill import transfer
from oomwise.cures.spill.saved_tensors import SMALLEST_SPILLED_BYTES
from oomwise.probe import accelerators

# The job may delete an optimizer after an OOM that it has caught.
_Group = list[weakref.ref[torch.Tensor]]


def _alive(group: _Group) -> list[torch.Tensor]:
    return [tensor for reference in group if (tensor := reference()) is not None]


def _state_by_storage() -> list[_Group]:
    """Finds every optimizer by its type, since a `Guard` is not told of any."""
    groups = defaultdict[int, dict[int, torch.Tensor]](dict)
    for optimizer in [one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer)]:
        attributes = vars(optimizer)  # a wrapper's properties lead to an optimizer that is found too
        # A CUDA graph would go on using the old addresses.
        if not any(group.get("capturable") for group in attributes.get("param_groups", ())):
            for _, tensor in tree.tensors(list(attributes.get("state", {}).values())):
                local = private_api.local_tensor(tensor)
                # bitsandbytes marks the state that CUDA pages by itself.
                if transfer.is_plain(local) and not (local.requires_grad or getattr(local, "is_paged", False)):
                    groups[private_api.storage_key_of(local)][id(local)] = local
    return [list(map(weakref.ref, group.values())) for group in groups.values()]


class OptimizerState:
    """While it is spilled, the state's tensors are the same objects with the same values, on the host."""

    def __init__(self) -> None:
        self._found: list[_Group] | None = None
        self._on_host: list[tuple[transfer.Spilled, _Group]] = []

    def spill(self, device: str | None) -> Iterator[int]:
        """Spills one more storage each time that it is advanced, and yields its size."""
        if self._found is None:
            self._found = _state_by_storage()
        for group, tensors in ((group, tensors) for group in self._found if (tensors := _alive(group))):
            key, place = private_api.storage_key_of(tensors[0]), accelerators.device_of(tensors[0].untyped_storage())
            is_there = place != "cpu" and device in (None, place) and key not in accelerators.spilled.devices
            is_large = tensors[0].untyped_storage().nbytes() >= SMALLEST_SPILLED_BYTES
            if is_there and is_large and transfer.has_no_other_user(tensors):
                self._on_host.append((spilled := transfer.Spilled(tensors), group))
                yield spilled.size_bytes

    @property
    def has_been_searched(self) -> bool:
        return self._found is not None

    def bring_back(self) -> None:
        """After an OOM, another call goes on with the rest."""
        while self._on_host:
            spilled, group = self._on_host[-1]
            if tensors := _alive(group):
                spilled.bring_back(tensors)
            self._on_host.pop()
        self._found = None
