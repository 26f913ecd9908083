"""Tensors that are still in their files. Each is a meta tensor, whose storage stands for a range of bytes."""

import ctypes
import io
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import MIB
from oomwise._torch import private_api

_CHUNK_BYTES = 16 * MIB


class NoSuchCheckpoint(OomwiseError, FileNotFoundError):
    """Also a FileNotFoundError, which is what scripts catch to start afresh."""


def damaged(name: object, why: str) -> OomwiseError:
    return OomwiseError(f"{name} is damaged or is no checkpoint ({why}): use an earlier one")


class _Place(NamedTuple):
    storage: StorageWeakRef  # it also keeps the key from being used again
    file: io.FileIO
    offset: int


class Store:
    def __init__(self) -> None:
        self._files: list[io.FileIO] = []
        self._places: dict[int, _Place] = {}
        self._chunk = bytearray()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files:
            file.close()

    def open(self, path: Path) -> io.FileIO:
        try:
            self._files.append(io.FileIO(path))
        except FileNotFoundError as error:
            raise NoSuchCheckpoint(f"{path} does not exist: pass a checkpoint's file or folder") from error
        except OSError as error:
            raise OomwiseError(f"cannot read {path} ({error.strerror}): check its permissions") from error
        return self._files[-1]

    def note(self, storage: torch.UntypedStorage, file: io.FileIO, offset: int) -> None:
        if offset + storage.nbytes() > file.seek(0, io.SEEK_END):
            raise damaged(file.name, "it is cut short")
        self._places[private_api.storage_key(storage)] = _Place(StorageWeakRef(storage), file, offset)

    def _place_of(self, value: object) -> _Place | None:
        is_meta = isinstance(value, torch.Tensor) and value.is_meta
        return self._places.get(private_api.storage_key_of(value)) if is_meta else None  # type: ignore[arg-type]

    def holds(self, value: object) -> bool:
        return self._place_of(value) is not None

    def offsets_in_use(self, file: io.FileIO) -> set[int]:
        return {one.offset for one in self._places.values() if one.file is file and not one.storage.expired()}

    def read(self, value: Any, device: Any = "cpu", dtype: torch.dtype | None = None) -> Any:
        """A tensor comes back as a real one, and anything else as it is."""
        if not self.holds(value):
            return value
        tensor = torch.empty_like(value, device=device, dtype=dtype)
        self.copy(value, tensor)
        return torch.nn.Parameter(tensor, value.requires_grad) if isinstance(value, torch.nn.Parameter) else tensor

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        place = self._place_of(source)
        with torch.no_grad():
            if place is None:
                target.copy_(source)
            elif source.numel():
                self._copy(place, source.detach(), target.detach())

    def _copy(self, place: _Place, source: torch.Tensor, target: torch.Tensor) -> None:
        """Straight into the target where the bytes are the same, and otherwise a chunk at a time."""
        reaches = [(size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True)]
        span_bytes = (sum(reaches) + 1) * source.itemsize
        start = place.offset + int(source.storage_offset()) * source.itemsize
        is_plain = source.is_contiguous() and not (source.is_conj() or source.is_neg())
        if is_plain and target.is_cpu and target.is_contiguous() and target.dtype == source.dtype:
            read_into(place.file, start, (ctypes.c_char * span_bytes).from_address(target.data_ptr()))
        elif span_bytes > _CHUNK_BYTES:
            axis = reaches.index(max(reaches))
            for halves in zip(source.chunk(2, axis), target.chunk(2, axis), strict=True):
                self._copy(place, *halves)
        else:
            if len(self._chunk) < span_bytes:
                self._chunk = bytearray(span_bytes)
            read_into(place.file, start, memoryview(self._chunk)[:span_bytes])
            values = torch.frombuffer(self._chunk, dtype=source.dtype, count=span_bytes // source.itemsize)
            values = values.as_strided(source.shape, source.stride())
            values = values.conj() if source.is_conj() else values
            target.copy_(-values if source.is_neg() else values)


def read_into(file: io.FileIO, offset: int, buffer: Any) -> None:
    view = memoryview(buffer).cast("B")
    file.seek(offset)
    while view:
        count = file.readinto(view)
        if not count:
            raise damaged(file.name, "it is cut short")
        view = view[count:]
