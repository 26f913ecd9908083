"""Spills the optimizers' state, which is idle from the start of a forward pass to the end of its backward pass."""

import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomwise._torch import private_api, tree
from oomwise.cures.spill import transfer
from oomwise.cures.spill.saved_tensors import SMALLEST_SPILLED_BYTES
from oomwise.probe import accelerators

# The tensors of one storage. The job may delete an optimizer after an OOM that it has caught.
_Group = list[weakref.ref[torch.Tensor]]


def _alive(group: _Group) -> list[torch.Tensor]:
    return [tensor for reference in group if (tensor := reference()) is not None]


def _shards(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(private_api.local_tensor, tensors))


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
                    groups[private_api.storage_key_of(local)][id(tensor)] = tensor
    return [list(map(weakref.ref, group.values())) for group in groups.values()]


def _is_idle(shards: list[torch.Tensor], device: str | None) -> bool:
    storage = shards[0].untyped_storage()
    place, is_spilled = (
        accelerators.device_of(storage),
        private_api.storage_key(storage) in accelerators.spilled.devices,
    )
    if place == "cpu" or device not in (None, place) or is_spilled or storage.nbytes() < SMALLEST_SPILLED_BYTES:
        return False
    return transfer.has_no_other_user(shards) and not any(map(private_api.is_held_in_cpp, shards))


class OptimizerState:
    """While a tensor is on the host, it has a class that brings it back at its first use. So no code can see it there.

    `with_room` calls a function, and makes room for as long as that runs out of memory.
    """

    def __init__(self, with_room: Callable[[Callable[[], None]], None]) -> None:
        self._with_room = with_room
        self._found: list[_Group] | None = None
        self._on_host: list[tuple[transfer.Spilled, _Group]] = []
        self._class_on_host = functools.cache(self._make_class)

    def _make_class(self, kind: type) -> type:
        def use(_: type, function: Callable[..., Any], __: object, args: Any = (), kwargs: Any = None) -> Any:
            used = {id(tensor) for _, tensor in tree.tensors((args, kwargs))}
            self._with_room(functools.partial(self.bring_back, used))
            return function(*args, **kwargs or {})

        return type(kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(use)})

    def spill(self, device: str | None) -> Iterator[int]:
        """Spills one more storage each time that it is advanced, and yields its size."""
        if self._found is None:
            self._found = _state_by_storage()
        for group in self._found:
            if (tensors := _alive(group)) and _is_idle(_shards(tensors), device):
                # Any stream may still read it: an asynchronous checkpoint copies it on one of its own.
                transfer.wait_for_all_streams(_shards(tensors)[0].untyped_storage().device)
                self._on_host.append((spilled := transfer.Spilled(_shards(tensors)), group))
                for tensor in tensors:
                    tensor.__class__ = self._class_on_host(type(tensor))
                yield spilled.size_bytes

    @property
    def is_on_host(self) -> bool:
        return bool(self._on_host)

    @property
    def has_been_searched(self) -> bool:
        return self._found is not None

    def bring_back(self, only_ids: set[int] | None = None) -> None:
        """After an OOM, another call goes on with the rest."""
        for spilled, group in reversed(self._on_host.copy()):
            tensors = _alive(group)
            if only_ids is None or not only_ids.isdisjoint(map(id, tensors)):
                if tensors:
                    spilled.bring_back(_shards(tensors))
                for tensor in tensors:
                    tensor.__class__ = type(tensor).__bases__[0]
                self._on_host.remove((spilled, group))
        if only_ids is None:
            self._found = None
