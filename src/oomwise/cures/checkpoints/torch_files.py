"""Reads what `torch.save` wrote, in the zip format or the older one, and leaves the tensors in the file."""

import ctypes
import io
import pickle
import pickletools
import re
import struct
import sys
import warnings
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise._torch import private_api
from oomwise.cures.checkpoints.lazy_tensors import LazyTensors, damaged, read_into

# These kinds of tensor check or convert their data as they are unpickled, so they cannot be meta tensors.
_NEEDS_DATA = re.compile(rb"_rebuild_(sparse|qtensor|nested|device_tensor|wrapper_subclass)")
_ZIP_HEADER = struct.Struct("<26xHH")
_LEGACY_PICKLES = 5
_LEGACY_COUNT_BYTES = 8


class _CannotStream(Exception):
    """The file has to be read whole. The message says why."""


class TorchFile:
    def __init__(self, tensors: LazyTensors, file: io.FileIO, weights_only: bool) -> None:
        self._tensors, self._file, self._weights_only = tensors, file, weights_only
        self._pickle = b""
        self._offsets: dict[str, int] = {}

    def read_structure(self) -> Any:
        """Returns the file's content, with a meta tensor for each tensor unless the file has to be read whole."""
        try:
            try:
                return self._read_lazily()
            except _CannotStream as reason:
                self._pickle = b""
                self._file.seek(0)
                content = torch.load(self._file, map_location="cpu", weights_only=self._weights_only)
                warnings.warn(f"oomwise: {self._file.name} was read whole, because {reason}", stacklevel=5)
                return content
        except (OomwiseError, MemoryError, Warning):
            raise
        except Exception as error:
            if unsafe := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
                raise OomwiseError(
                    f"{self._file.name} contains {unsafe[1]}, and unpickling that can run code: "
                    "if you trust the file, pass {'weights_only': False} after the path"
                ) from error
            first_line = str(error).partition("\n")[0]
            raise damaged(self._file.name, f"{type(error).__name__}: {first_line[:80]}") from error

    def read_tensors_in_use(self) -> Any:
        """Unpickles the content again, with real data in the tensors that are still referred to. None if none is.

        Unlike reading them one by one, this keeps their shared storages, and reaches tensors inside any object.
        """
        needed = self._tensors.offsets_in_use(self._file)
        if not needed:
            return None

        def storage_for(key: str, size_bytes: int) -> torch.UntypedStorage:
            if self._offsets[key] not in needed:
                return torch.UntypedStorage(size_bytes, device="meta")
            storage = torch.UntypedStorage(size_bytes, device="cpu")
            if size_bytes:
                read_into(self._file, self._offsets[key], (ctypes.c_char * size_bytes).from_address(storage.data_ptr()))
            return storage

        return self._unpickle(storage_for)[0]

    def _read_lazily(self) -> Any:
        self._file.seek(0)
        legacy_keys, start = (None, 0) if self._file.read(4) == b"PK\x03\x04" else self._index_legacy()
        if legacy_keys is None:
            self._index_zip()
        if sys.byteorder != "little" or _NEEDS_DATA.search(self._pickle):
            raise _CannotStream("it holds sparse, quantized or other special tensors")
        try:
            content, storages = self._unpickle(lambda _, size_bytes: torch.UntypedStorage(size_bytes, device="meta"))
        except (RuntimeError, TypeError) as error:
            raise _CannotStream("an object in it needs its tensors' values") from error
        for key in legacy_keys or ():
            self._offsets[key] = start + _LEGACY_COUNT_BYTES
            start = self._offsets[key] + storages[key].nbytes()
        for key, storage in storages.items():
            self._tensors.register(storage, self._file, self._offsets[key])
        return content

    def _index_zip(self) -> None:
        with zipfile.ZipFile(self._file) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            is_swapped = "byteorder" in entries and archive.read(entries["byteorder"]) != b"little"
        if is_swapped or any(entry.compress_type for entry in entries.values()):
            raise _CannotStream("it is compressed or big-endian")
        for name, entry in entries.items():
            self._file.seek(entry.header_offset)
            start = entry.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(self._file.read(_ZIP_HEADER.size)))
            if name == "data.pkl":  # not through zipfile, since torch can leave the checksums out
                read_into(self._file, start, buffer := bytearray(entry.file_size))
                self._pickle = bytes(buffer)
            elif name.startswith("data/"):
                self._offsets[name.removeprefix("data/")] = start

    def _index_legacy(self) -> tuple[list[str], int]:
        """Returns the storages' keys and the offset of their data.

        The file starts with five pickles: the fourth is the content, and the fifth lists the keys.
        """
        ends = [0]
        with open(self._file.fileno(), "rb", closefd=False) as buffered:
            buffered.seek(0)
            for _ in range(_LEGACY_PICKLES):
                operations = [(operation.name, argument) for operation, argument, _ in pickletools.genops(buffered)]
                ends.append(buffered.tell())
            buffered.seek(ends[3])
            self._pickle = buffered.read(ends[4] - ends[3])
        return [str(argument) for name, argument in operations if "UNICODE" in name or "STRING" in name], ends[5]

    def _unpickle(self, storage_for: Callable[[str, int], torch.UntypedStorage]) -> tuple[Any, dict[str, Any]]:
        storages: dict[str, torch.UntypedStorage] = {}

        def load_storage(identity: Any) -> Any:
            _, kind, key, _, elements, *view = identity
            if any(view):
                raise _CannotStream("an old version of torch saved it with views of storages")
            dtype = private_api.dtype_of_storage_type(kind)
            if key not in storages:
                storages[key] = storage_for(key, elements * dtype.itemsize)
            return private_api.typed_storage(storages[key], dtype)

        base: Any = private_api.weights_only_unpickler() if self._weights_only else pickle.Unpickler
        # Set on the instance, since a class is freed only by the garbage collector and would keep the storages alive.
        subclass = type("Unpickler", (base,), {"persistent_load": lambda self, identity: self.load_storage(identity)})
        unpickler = subclass(io.BytesIO(self._pickle), encoding="utf-8")
        unpickler.load_storage = load_storage
        return unpickler.load(), storages
