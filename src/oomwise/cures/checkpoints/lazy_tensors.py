"""Tensors whose data is still on disk. Each is a meta tensor, whose storage stands for a range of bytes in a file."""

import contextlib
import ctypes
import io
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import MIB
from oomwise._torch import private_api, tree

_CHUNK_BYTES = 16 * MIB


class CheckpointNotFound(OomwiseError, FileNotFoundError):
    """The path does not exist. Scripts catch FileNotFoundError to start from scratch, so this is one too."""


def damaged(path: object, reason: str) -> OomwiseError:
    return OomwiseError(f"{path} is damaged or is not a checkpoint ({reason}): resume from an earlier one")


class _Location(NamedTuple):
    storage: StorageWeakRef  # also keeps the storage's key from being reused
    file: io.FileIO
    offset: int


class LazyTensors(contextlib.ExitStack):
    """Knows where each meta tensor's data is, and reads it on demand. Its files stay open until the block ends."""

    def __init__(self) -> None:
        super().__init__()
        self._locations: dict[int, _Location] = {}
        self._chunk = bytearray()

    def open(self, path: Path) -> io.FileIO:
        try:
            return self.enter_context(io.FileIO(path))
        except FileNotFoundError as error:
            raise CheckpointNotFound(f"{path} does not exist: pass a checkpoint's file or folder") from error
        except OSError as error:
            raise OomwiseError(f"cannot read {path} ({error.strerror}): check its permissions") from error

    def register(self, storage: torch.UntypedStorage, file: io.FileIO, offset: int) -> None:
        if offset + storage.nbytes() > file.seek(0, io.SEEK_END):
            raise damaged(file.name, "it is truncated")
        self._locations[private_api.storage_key(storage)] = _Location(StorageWeakRef(storage), file, offset)

    def is_unread(self, value: object) -> bool:
        is_meta = isinstance(value, torch.Tensor) and value.is_meta
        return is_meta and private_api.storage_key_of(value) in self._locations  # type: ignore[arg-type]

    def offsets_in_use(self, file: io.FileIO) -> set[int]:
        """Returns the offsets of the file's storages that some tensor still refers to."""
        return {one.offset for one in self._locations.values() if one.file is file and not one.storage.expired()}

    def read(self, value: Any, device: Any = "cpu", dtype: torch.dtype | None = None) -> Any:
        """Returns an unread tensor as a real one, and any other value as it is."""
        if not self.is_unread(value):
            return value
        tensor = torch.empty_like(value, device=device, dtype=dtype)
        self.copy(value, tensor)
        return torch.nn.Parameter(tensor, value.requires_grad) if isinstance(value, torch.nn.Parameter) else tensor

    def read_nested(self, entry: Any, device: Any = "cpu") -> Any:
        """Returns the entry with every tensor in it read."""
        if not any(self.is_unread(leaf) for _, leaf in tree.leaves(entry)):
            return entry
        return tree.transform(entry, lambda _, leaf: self.read(leaf, device))

    @torch.no_grad()
    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if not self.is_unread(source):
            target.copy_(source)
        elif source.numel():
            self._stream(self._locations[private_api.storage_key_of(source)], source.detach(), target.detach())

    def _stream(self, location: _Location, source: torch.Tensor, target: torch.Tensor) -> None:
        """Reads straight into the target if its bytes are laid out as in the file, and otherwise a chunk at a time."""
        extents = [(size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True)]
        span_bytes = (sum(extents) + 1) * source.itemsize
        start = location.offset + int(source.storage_offset()) * source.itemsize
        is_plain = source.is_contiguous() and not (source.is_conj() or source.is_neg())
        if is_plain and target.is_cpu and target.is_contiguous() and target.dtype == source.dtype:
            read_into(location.file, start, (ctypes.c_char * span_bytes).from_address(target.data_ptr()))
        elif span_bytes > _CHUNK_BYTES:
            axis = extents.index(max(extents))
            for halves in zip(source.chunk(2, axis), target.chunk(2, axis), strict=True):
                self._stream(location, *halves)
        else:
            if len(self._chunk) < span_bytes:
                self._chunk = bytearray(span_bytes)
            read_into(location.file, start, memoryview(self._chunk)[:span_bytes])
            values = torch.frombuffer(self._chunk, dtype=source.dtype, count=span_bytes // source.itemsize)
            values = values.as_strided(source.shape, source.stride())
            values = values.conj() if source.is_conj() else values
            target.copy_(-values if source.is_neg() else values)


def read_into(file: io.FileIO, offset: int, buffer: Any) -> None:
    """Fills the buffer from the file. One system call may return less than was asked for."""
    view = memoryview(buffer).cast("B")
    file.seek(offset)
    while view:
        count = file.readinto(view)
        if not count:
            raise damaged(file.name, "it is truncated")
        view = view[count:]
