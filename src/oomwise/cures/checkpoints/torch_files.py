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
from oomwise.cures.checkpoints.stored import Store, damaged, read_into

# These check or convert their data as they are rebuilt.
_NEEDS_DATA = re.compile(rb"_rebuild_(sparse|qtensor|nested|device_tensor|wrapper_subclass)")
_ZIP_HEADER = struct.Struct("<26xHH")
_LEGACY_PICKLES = 5
_LEGACY_COUNT_BYTES = 8


class _CannotStream(Exception):
    pass


class TorchFile:
    def __init__(self, store: Store, file: io.FileIO, weights_only: bool) -> None:
        self._store, self._file, self._weights_only = store, file, weights_only
        self._pickle = b""
        self._offsets: dict[str, int] = {}
        self._is_streamed = True

    def outline(self) -> Any:
        """The file's content, with its tensors unread."""
        try:
            try:
                return self._outline()
            except _CannotStream as reason:
                self._is_streamed, self._pickle = False, b""
                self._file.seek(0)
                content = torch.load(self._file, map_location="cpu", weights_only=self._weights_only)
                warnings.warn(f"oomwise: {self._file.name} was read whole, since {reason}", stacklevel=5)
                return content
        except (OomwiseError, MemoryError, Warning):
            raise
        except Exception as error:
            if unsafe := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
                raise OomwiseError(
                    f"{self._file.name} holds a {unsafe[1]}, and loading that can run code: "
                    "if you trust the file, pass the options {'weights_only': False}"
                ) from error
            raise damaged(
                self._file.name, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"
            ) from error

    def with_tensors_in_use(self) -> Any:
        """The content again, in which each tensor that is still referred to is real. None if there is none.

        That keeps ties between them, and reaches those inside any object.
        """
        needed = self._store.offsets_in_use(self._file) if self._is_streamed else None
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

    def _outline(self) -> Any:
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
            self._store.note(storage, self._file, self._offsets[key])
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
        """Five pickles, of which the fourth is the content and the fifth its storages' keys. Then those storages."""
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
                raise _CannotStream("it is from a version of torch that saved views of storages")
            dtype = private_api.dtype_of_storage_type(kind)
            if key not in storages:
                storages[key] = storage_for(key, elements * dtype.itemsize)
            return private_api.typed_storage(storages[key], dtype)

        base: Any = private_api.weights_only_unpickler() if self._weights_only else pickle.Unpickler
        unpickler = _with_storages(base)(io.BytesIO(self._pickle), encoding="utf-8")
        unpickler.load_storage = load_storage
        return unpickler.load(), storages


def _with_storages(base: type) -> Any:
    return type("Unpickler", (base,), {"persistent_load": lambda self, identity: self.load_storage(identity)})
