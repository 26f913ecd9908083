"""Opens a log or snapshot, decompresses it, and tells which it is from its first bytes, since a pipe has no name."""

import contextlib
import importlib
import io
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

from oomwise._base import progress
from oomwise._base.errors import OomwiseError

STANDARD_INPUT = "-"

_HEAD_BYTES = 64 * 1024
_MOST_COMPRESSION_LAYERS = 3
# NUL is not counted: a log that was rotated while it was being written starts with a run of them.
_BINARY_CHARACTER = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_MOST_BINARY_SHARE = 0.05

_COMPRESSIONS = (("gzip", rb"\x1f\x8b"), ("bz2", rb"BZh[1-9](?:1AY&SY|\x17rE8P)"), ("lzma", rb"\xfd7zXZ\0"))
_WANTED = "pass the run's log, or a snapshot from torch.cuda.memory._dump_snapshot"
_CHECKPOINT = f"is a model checkpoint, which does not record memory use: {_WANTED}"
_WRONG_FILES = (
    (rb"PK\x03\x04.{26}[^\0]{0,255}?/(?:data\.pkl|data/|\.data/|byteorder|version)", _CHECKPOINT),
    (rb"\x80[\x02-\x05](?:\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", _CHECKPOINT),  # torch.save before 1.6
    (rb'.{4}\0{4}\{\s*"|GGUF.\0', _CHECKPOINT),  # safetensors starts with the length of its JSON header
    (rb"PK\x03\x04|.{257}ustar[\0 ]|7z\xbc\xaf", "is an archive: unpack it, and pass the log or snapshot inside"),
    (rb"\x28\xb5\x2f\xfd", "is compressed with zstd: pipe it in with `zstdcat FILE | oomwise explain -`"),
    (rb'\{"kind":"(?:launch|process)"', "is one file of a recording: pass its folder"),
    (rb"\x89PNG|\xff\xd8\xff", "is a picture: paste the error's text into `oomwise explain -`"),
)


def decode_text(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decodes chunks of a file, from its start: as UTF-8, or as UTF-16 after a BOM. Bad bytes become U+FFFD."""
    import webencodings  # type: ignore[import-untyped]  # here, since a watched job may have only torch

    texts: Iterator[str] = webencodings.iter_decode(chunks, "utf-8")[0]
    return texts


class _PeekingReader(io.RawIOBase):
    """Exposes a stream's first bytes as `head` without consuming them. Damaged compressed data sets `is_cut`."""

    def __init__(self, inner: Any, name: str, shows_progress: bool = False) -> None:
        self._inner, self._name = inner, name
        self._shows_progress, self._bytes_read = shows_progress, 0
        self._total_bytes = os.path.getsize(name) if shows_progress and os.path.isfile(name) else None
        self._ended = self.is_cut = False
        self.head = b""
        while len(self.head) < _HEAD_BYTES and (more := self._read(_HEAD_BYTES)):
            self.head += more
        self._unread = self.head

    def _read(self, most_bytes: int) -> bytes:
        try:
            # Unlike read, read1 keeps what it has decompressed when the data ends early.
            data: bytes = b"" if self._ended else self._inner.read1(most_bytes)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise OomwiseError(
                    f"cannot read {self._name} ({error.strerror}): copy it to a local disk and try again"
                ) from error
            if not isinstance(error, EOFError | OSError | zlib.error) and type(error).__name__ != "LZMAError":
                raise
            data, self.is_cut = b"", True
        self._ended = not data  # a terminal would wait for a second Ctrl-D
        if self._shows_progress:
            self._bytes_read += len(data)
            progress.note(f"reading {os.path.basename(self._name)}", self._bytes_read, self._total_bytes)
        return data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        data = data or self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@dataclass(frozen=True)
class Source:
    """An opened log or snapshot. `stream` is decompressed, starts at the first byte, and cannot seek."""

    kind: Literal["log", "snapshot"]
    name: str
    stream: BinaryIO
    _readers: list[_PeekingReader]

    @property
    def is_cut(self) -> bool:
        """Whether compressed data ended early. This is only known once the stream has been read."""
        return any(reader.is_cut for reader in self._readers)

    def cut_error(self) -> OomwiseError:
        return OomwiseError(
            f"{self.name} is truncated or damaged, and its readable part has no OOM: copy or compress it again"
        )


def _kind(head: bytes, name: str) -> Literal["log", "snapshot"]:
    for magic, problem in _WRONG_FILES:
        if re.match(magic, head, re.DOTALL):
            raise OomwiseError(f"{name} {problem}")
    if re.match(rb"\x80[\x02-\x05]", head):
        return "snapshot"
    text = "".join(decode_text([head])).replace("\0", "")
    if len(_BINARY_CHARACTER.findall(text)) > _MOST_BINARY_SHARE * len(text):
        raise OomwiseError(f"{name} is binary, but not a memory snapshot: {_WANTED}")
    return "log"


def as_source(stream: BinaryIO, name: str) -> Source:
    readers = [_PeekingReader(stream, name, shows_progress=True)]
    for _ in range(_MOST_COMPRESSION_LAYERS):
        if module := next((name for name, magic in _COMPRESSIONS if re.match(magic, readers[-1].head)), None):
            try:
                library = importlib.import_module(module)
            except ImportError as error:
                raise OomwiseError(f"this Python has no {module} module: decompress {name} first") from error
            readers.append(_PeekingReader(library.open(io.BufferedReader(readers[-1])), name))
    head = readers[-1].head
    source = Source(_kind(head, name), name, io.BufferedReader(readers[-1]), readers)
    if not head:
        raise source.cut_error() if source.is_cut else OomwiseError(f"{name} is empty: {_WANTED}")
    return source


@contextlib.contextmanager
def open_source(path: Path | str) -> Iterator[Source]:
    """Opens a file or a pipe, or standard input for `-`."""
    if str(path) == STANDARD_INPUT:
        if sys.stdin is None:
            raise OomwiseError("standard input is closed: pass a file")
        yield as_source(sys.stdin.buffer, "standard input")
        return
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except IsADirectoryError as error:
            raise OomwiseError(f"{path} is a folder: pass a file") from error
        except (FileNotFoundError, NotADirectoryError) as error:
            raise OomwiseError(f"{path} does not exist: check the path") from error
        except OSError as error:
            raise OomwiseError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from error
        yield as_source(file, str(path))
