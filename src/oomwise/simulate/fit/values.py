"""Tensors with no values. They are ordinary CPU tensors, whose storages all lie over one mapping that is never written.

That keeps parameters, views, copies and subclasses working as they always do. Tensors that do not depend on weights,
such as tokens and masks, keep their values, since scripts decide shapes by them.
"""

import mmap
import sys
import weakref
from typing import Any

import torch

from oomwise._base.sizes import GIB
from oomwise._torch import private_api
from oomwise.probe.tensors import storages
from oomwise.simulate.ops import Layout

# Up to here a tensor has memory of its own, with a stand-in value.
SMALL_BYTES = 64

_LINUX_NORESERVE = 0x4000
_OFFSET_BYTES = 64
_SPREAD_BYTES = GIB // 4
_WEIGHT_DTYPES = (torch.uint8, torch.int8)


def _untouched(size_bytes: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size_bytes)
    flags = mmap.MAP_PRIVATE | (_LINUX_NORESERVE if sys.platform == "linux" else 0)
    return mmap.mmap(-1, size_bytes, flags)


class Values:
    def __init__(self) -> None:
        self._unknown: dict[int, weakref.ref[Any]] = {}
        self._files: dict[int, tuple[weakref.ref[Any], range]] = {}
        self._mapping = _untouched(2 * _SPREAD_BYTES)
        self._offset = 0

    def blank(self, layout: Layout, stand_in: int = 0) -> torch.Tensor:
        if layout.bytes <= SMALL_BYTES:
            tensor = torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="cpu")
            tensor.fill_(stand_in)
        else:
            if layout.bytes + _SPREAD_BYTES > len(self._mapping):
                self._mapping = _untouched(layout.bytes * 5 // 4 + _SPREAD_BYTES)
            # Libraries tell tied weights by their addresses, so each storage starts at its own.
            self._offset = (self._offset + _OFFSET_BYTES) % _SPREAD_BYTES
            flat = torch.frombuffer(self._mapping, dtype=torch.uint8, count=layout.bytes, offset=self._offset)
            tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
            tensor.set_(flat.untyped_storage(), 0, layout.size, layout.stride)
        self.forget(tensor)
        return tensor

    def forget(self, tensor: torch.Tensor) -> None:
        for storage in storages(tensor):
            key = private_api.storage_key(storage)
            if key not in self._unknown:
                self._unknown[key] = weakref.ref(storage, lambda _, key=key: self._unknown.pop(key, None))  # type: ignore[misc]

    def note_mapped_file(self, storage: torch.UntypedStorage) -> None:
        """Reading its weights would bring them into RAM. Its whole numbers may be data, and stay known."""
        key, span = private_api.storage_key(storage), range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        self._files[key] = weakref.ref(storage, lambda _: self._files.pop(key, None)), span

    def is_unknown(self, tensor: torch.Tensor) -> bool:
        try:
            if private_api.storage_key_of(tensor) in self._unknown:
                return True
        except RuntimeError:  # sparse
            return False
        if not self._files or not (tensor.is_floating_point() or tensor.dtype in _WEIGHT_DTYPES):
            return False
        address = tensor.data_ptr()
        return tensor.dim() > 0 and any(address in span for _, span in list(self._files.values()))
