"""Which storages are on the pretended device, and what each has been charged."""

import threading
import weakref
from collections import deque
from typing import Any

import torch

from oomwise._torch import private_api
from oomwise.probe.tensors import storages


class Ledger:
    """Subclasses say what a charge is. Each is made once, and ended when its storage dies."""

    def __init__(self) -> None:
        self.index = 0
        self.indices_named: set[int] = set()
        self.lock = threading.RLock()
        self._held: dict[int, tuple[weakref.ref[Any], int, Any]] = {}
        # A collection can free a storage in the middle of a charge, so frees wait here for the next one.
        self._ended: deque[Any] = deque()

    def _open(self, size_bytes: int) -> Any:
        raise NotImplementedError

    def _close(self, charge: Any) -> None:
        raise NotImplementedError

    def holds(self, tensor: torch.Tensor) -> bool:
        try:
            return private_api.storage_key_of(tensor) in self._held
        except RuntimeError:  # sparse, or a wrapper around other tensors
            return any(map(self.holds_storage, storages(tensor)))

    def holds_storage(self, storage: torch.UntypedStorage) -> bool:
        return private_api.storage_key(storage) in self._held

    def charge_of(self, tensor: torch.Tensor) -> Any:
        try:
            entry = self._held.get(private_api.storage_key_of(tensor))
        except RuntimeError:
            return None
        return entry and entry[2]

    def charge(self, tensor: torch.Tensor) -> None:
        for storage in storages(tensor):
            self.charge_storage(storage)

    def charge_storage(self, storage: torch.UntypedStorage) -> None:
        """A storage that was resized gets its new block before it gives up the old one, as on a GPU."""
        key, size_bytes = private_api.storage_key(storage), storage.nbytes()
        with self.lock:
            earlier = self._held.get(key)
            if earlier is None or earlier[1] != size_bytes:
                self.settle()
                charge = self._open(size_bytes) if size_bytes else None
                self._held[key] = weakref.ref(storage, lambda _: self._end(key)), size_bytes, charge
                self._ended.append(earlier and earlier[2])

    def hand_over(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """`target` takes the place of `source`, where a GPU would have written into it."""
        storage, source_key = target.untyped_storage(), private_api.storage_key_of(source)
        key, (reference, size_bytes, charge) = private_api.storage_key(storage), self._held[source_key]
        self._held[source_key] = reference, size_bytes, None
        self._held[key] = weakref.ref(storage, lambda _: self._end(key)), size_bytes, charge

    def release(self, tensor: torch.Tensor) -> None:
        for storage in storages(tensor):
            self._end(private_api.storage_key(storage))

    def open_temporary(self, size_bytes: int) -> Any:
        with self.lock:
            self.settle()
            return self._open(size_bytes) if size_bytes else None

    def close_temporary(self, charge: Any) -> None:
        self._ended.append(charge)

    def _end(self, key: int) -> None:
        if (entry := self._held.pop(key, None)) is not None:
            self._ended.append(entry[2])

    def settle(self) -> None:
        with self.lock:
            while self._ended:
                if (charge := self._ended.popleft()) is not None:
                    self._close(charge)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
