"""Loads a pickle of plain data as a stream. It runs no code from the file."""

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from oomwise._base.errors import OomwiseError
from oomwise.evidence.snapshots.opcodes import HOW_TO_DUMP, checked_opcodes

_BUFFER_BYTES = 64 * 1024


class Malformed(Exception):
    """Its message completes "… is not a memory snapshot, since …"."""


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._unread = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._unread or memoryview(next(self._pieces, b""))
        size = min(len(piece), len(buffer))
        buffer[:size], self._unread = piece[:size], piece[size:]
        return size


class _PlainUnpickler(pickle.Unpickler):
    def __init__(self, pieces: Iterator[bytes], on_batch: Callable[[Any], object]) -> None:
        self._on_batch = on_batch
        super().__init__(io.BufferedReader(_Joined(pieces), _BUFFER_BYTES))

    def find_class(self, module: str, attribute: str) -> NoReturn:
        wanted = f"{module}.{attribute}"[:80]
        raise Malformed(f"it would run code ({wanted})")

    def persistent_load(self, entries: Any) -> None:
        self._on_batch(entries)


def load_plain(chunks: Iterator[bytes], name: str, on_batch: Callable[[Any], object]) -> object:
    """Each time that a long list grows by a batch, `on_batch` may put its entries in a smaller form."""
    try:
        return _PlainUnpickler(checked_opcodes(chunks, name), on_batch).load()
    except (OomwiseError, Malformed):
        raise
    except MemoryError as error:
        raise OomwiseError(
            f"{name} does not fit in this machine's memory: read it on a machine with more RAM"
        ) from error
    except Exception as error:  # pickle can raise almost anything on bad data
        raise OomwiseError(f"{name} is damaged or truncated: copy it again, or {HOW_TO_DUMP}") from error
