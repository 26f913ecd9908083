"""Pickles records one after another into an anonymous file, and maps that into memory.

Reading a Python object writes to its reference count, so a forked worker copies its page. Reading bytes does not.
"""

import array
import contextlib
import copyreg
import functools
import gc
import io
import mmap
import os
import pickle
import sys
import tempfile
import traceback
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import context, reduction
from typing import Any

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import MIB

_FLUSH_BYTES = MIB
_WORD_BYTES = 8


class RecordPickler:
    """Pickles records into one buffer, so that each can be unpickled alone."""

    def __init__(self) -> None:
        self.buffer = io.BytesIO()
        self._pickler = pickle.Pickler(self.buffer, protocol=4)
        if torch := sys.modules.get("torch"):
            self._pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}

    def append(self, record: object) -> None:
        self._pickler.dump(record)
        self._pickler.clear_memo()

    def take(self) -> bytes:
        """Returns the buffer's content, and empties it."""
        data = self.buffer.getvalue()
        self.buffer.seek(0)
        self.buffer.truncate()
        return data


def _reduce_tensor(tensor: Any) -> Any:
    """Pickles a plain tensor as its bytes. torch takes 100 times as long, and saves the whole storage behind a view."""
    torch = sys.modules["torch"]
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_nested)
    if is_plain and tensor.numel() and not tensor.is_quantized:
        flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
        data = bytearray(flat.nbytes)
        torch.frombuffer(data, dtype=tensor.dtype).copy_(flat)
        return _rebuild_tensor, (bytes(data), str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    return tensor.__reduce_ex__(4)


def _rebuild_tensor(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    import torch

    values = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))
    return (values if len(shape) == 1 else values.view(shape)).clone()  # a worker's collate may resize its storage


class PackedRecords:
    """A mapped file that holds the records, then their offsets, then a dict's hash table. Each number has 8 bytes."""

    def __init__(self, descriptor: int, count: int, table_length: int) -> None:
        self._descriptor, self.count, self._table_length = descriptor, count, table_length
        weakref.finalize(self, os.close, descriptor)
        _freeze_gc_in_workers()
        self.data = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        words = self.data[len(self.data) - (count + 1 + table_length) * _WORD_BYTES :].cast("Q")
        self.starts, self.table = words[: count + 1], words[count + 1 :]

    def raw(self, index: int) -> memoryview:
        return self.data[self.starts[index] : self.starts[index + 1]]

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being spawned gets the file's descriptor. Any other pickle gets a copy of the bytes."""
        if context.get_spawning_popen() is not None and hasattr(reduction, "DupFd"):
            return _from_descriptor, (reduction.DupFd(self._descriptor), self.count, self._table_length)
        return _from_bytes, (bytes(self.data), self.count, self._table_length)


@functools.cache
def _freeze_gc_in_workers() -> None:
    """Unpickling records sets off full garbage collections, which write to every object that a worker inherits."""

    def freeze_in_a_worker() -> None:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        if "torch.utils.data.dataloader" in callers:
            gc.freeze()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=freeze_in_a_worker)


def _from_descriptor(handle: Any, count: int, table_length: int) -> PackedRecords:
    return PackedRecords(handle.detach(), count, table_length)


def _from_bytes(data: bytes, count: int, table_length: int) -> PackedRecords:
    with _anonymous_file() as file:
        file.write(data)
        file.flush()
        return PackedRecords(os.dup(file.fileno()), count, table_length)


def _anonymous_file() -> Any:
    """Opens a file that vanishes with its last user. On Linux it is a memfd, which needs no room in /dev/shm."""
    with contextlib.suppress(OSError, AttributeError):
        return open(os.memfd_create("oomwise-records"), "r+b")
    return tempfile.TemporaryFile()


def pack(records: Iterable[object], make_table: Callable[[], "array.array[int]"] | None = None) -> PackedRecords:
    """Packs the records. For a dict, keys and values alternate, and `make_table` builds the hash table."""
    pickler, starts, written_bytes = RecordPickler(), array.array("Q", [0]), 0
    with _anonymous_file() as file:
        for record in records:
            try:
                pickler.append(record)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                number = (len(starts) - 1) // (2 if make_table else 1)
                raise OomwiseError(f"record {number:,} cannot be shared ({error}): make it picklable") from error
            starts.append(written_bytes + pickler.buffer.tell())
            if starts[-1] - written_bytes >= _FLUSH_BYTES:
                written_bytes += file.write(pickler.take())
        table = make_table() if make_table else array.array("Q")
        for part in (pickler.take(), bytes(-starts[-1] % _WORD_BYTES), starts, table):
            file.write(part)
        file.flush()
        return PackedRecords(os.dup(file.fileno()), len(starts) - 1, len(table))
