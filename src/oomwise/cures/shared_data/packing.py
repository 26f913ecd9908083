"""Pickles records one after another into a file that has no name, and maps it.

Reading a Python object writes to its reference count, which makes a forked worker copy its page. Bytes have none.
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


class Encoder:
    def __init__(self) -> None:
        self.buffer = io.BytesIO()
        self._pickler = pickle.Pickler(self.buffer, protocol=4)
        if torch := sys.modules.get("torch"):
            self._pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}

    def append(self, record: object) -> None:
        self._pickler.dump(record)
        self._pickler.clear_memo()

    def take(self) -> bytes:
        data = self.buffer.getvalue()
        self.buffer.seek(0)
        self.buffer.truncate()
        return data


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own way takes a hundred times as long, and saves the whole storage behind a view."""
    torch = sys.modules["torch"]
    is_plain = tensor.is_cpu and tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_nested)
    if is_plain and tensor.numel() and not tensor.is_quantized:
        flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
        data = bytearray(flat.nbytes)
        torch.frombuffer(data, dtype=tensor.dtype).copy_(flat)
        return _tensor, (bytes(data), str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
    return tensor.__reduce_ex__(4)


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    import torch

    values = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))
    return (values if len(shape) == 1 else values.view(shape)).clone()  # a worker's collate may resize its storage


class Pack:
    """The records, then the offset of each one's start, then a table of the owner's own. All numbers have 8 bytes."""

    def __init__(self, descriptor: int, count: int, table_length: int) -> None:
        self._descriptor, self.count, self._table_length = descriptor, count, table_length
        weakref.finalize(self, os.close, descriptor)
        _spare_workers_the_collector()
        self.data = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        words = self.data[len(self.data) - (count + 1 + table_length) * _WORD_BYTES :].cast("Q")
        self.starts, self.table = words[: count + 1], words[count + 1 :]

    def raw(self, index: int) -> memoryview:
        return self.data[self.starts[index] : self.starts[index + 1]]

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is being started gets the file itself. Any other pickle must stand alone."""
        if context.get_spawning_popen() is not None and hasattr(reduction, "DupFd"):
            return _from_descriptor, (reduction.DupFd(self._descriptor), self.count, self._table_length)
        return _from_bytes, (bytes(self.data), self.count, self._table_length)


@functools.cache
def _spare_workers_the_collector() -> None:
    """Unpickling makes containers, which set off full collections, and those write to every inherited object."""

    def freeze_in_a_worker() -> None:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        if "torch.utils.data.dataloader" in callers:
            gc.freeze()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=freeze_in_a_worker)


def _from_descriptor(handle: Any, count: int, table_length: int) -> Pack:
    return Pack(handle.detach(), count, table_length)


def _from_bytes(data: bytes, count: int, table_length: int) -> Pack:
    with _nameless_file() as file:
        file.write(data)
        file.flush()
        return Pack(os.dup(file.fileno()), count, table_length)


def _nameless_file() -> Any:
    """Linux's memfd is memory that /dev/shm's size does not limit. Either kind vanishes with its last user."""
    with contextlib.suppress(OSError, AttributeError):
        return open(os.memfd_create("oomwise-records"), "r+b")
    return tempfile.TemporaryFile()


def pack(records: Iterable[object], make_table: Callable[[], "array.array[int]"] | None = None) -> Pack:
    encoder, starts, written_bytes = Encoder(), array.array("Q", [0]), 0
    with _nameless_file() as file:
        for record in records:
            try:
                encoder.append(record)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                number = (len(starts) - 1) // (2 if make_table else 1)
                raise OomwiseError(
                    f"record {number:,} cannot be shared ({error}): keep only plain data in it"
                ) from error
            starts.append(written_bytes + encoder.buffer.tell())
            if starts[-1] - written_bytes >= _FLUSH_BYTES:
                written_bytes += file.write(encoder.take())
        table = make_table() if make_table else array.array("Q")
        for part in (encoder.take(), bytes(-starts[-1] % _WORD_BYTES), starts, table):
            file.write(part)
        file.flush()
        return Pack(os.dup(file.fileno()), len(starts) - 1, len(table))
