"""Opens what the user names, and tells its kind from its first bytes, since names lie and pipes have none."""

import contextlib
import importlib
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

from oomwise._base import progress
from oomwise._base.errors import OomwiseError

STANDARD_INPUT = "-"

_HEAD_BYTES = 64 * 1024
_MOST_PACKINGS = 3
_CONTROL_SHARE = 0.05
_TEXT_CONTROLS = b"\0\a\b\t\n\v\f\r\x1b"
_BINARY_CONTROLS = bytes(set(range(32)) - set(_TEXT_CONTROLS))

_PACKINGS = (("gzip", rb"\x1f\x8b"), ("bz2", rb"BZh[1-9](?:1AY&SY|\x17rE8P)"), ("lzma", rb"\xfd7zXZ\0"))
_WANTED = "pass the run's log, or a snapshot from torch.cuda.memory._dump_snapshot"
_CHECKPOINT = f"is a model checkpoint, which says nothing about memory: {_WANTED}"
_REFUSALS = (
    (rb"PK\x03\x04.{26}[^\0]{0,255}?/(?:data\.pkl|data/|\.data/|byteorder|version)", _CHECKPOINT),
    (rb"\x80[\x02-\x05](?:\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", _CHECKPOINT),  # torch.save before 1.6
    (rb'.{4}\0{4}\{\s*"|GGUF.\0', _CHECKPOINT),  # safetensors starts with the length of its JSON header
    (rb"PK\x03\x04|.{257}ustar[\0 ]|7z\xbc\xaf", "is an archive: unpack it, and pass the log or snapshot inside"),
    (rb"\x28\xb5\x2f\xfd", "is compressed with zstd: pipe it in with `zstdcat FILE | oomwise explain -`"),
    (rb'\{"kind":"(?:launch|process)"', "is one file of a recording: pass its folder"),
    (rb"\x89PNG|\xff\xd8\xff", "is a picture: paste the error's text into `oomwise explain -`"),
)


def _size_of(stream: BinaryIO) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return os.fstat(stream.fileno()).st_size or None
    return None


class _Reader(io.RawIOBase):
    """Reads its head ahead without losing it, and ends quietly where packed data is cut or damaged."""

    def __init__(self, inner: Any, name: str, is_outermost: bool = False) -> None:
        self._inner, self._name = inner, name
        self._is_outermost, self._bytes_read = is_outermost, 0
        self._total_bytes = _size_of(inner) if is_outermost else None
        self._ended = self.is_cut = False
        self.head = b""
        while len(self.head) < _HEAD_BYTES and (more := self._read(_HEAD_BYTES)):
            self.head += more
        self._unread = self.head

    def _read(self, most_bytes: int) -> bytes:
        try:
            # read1, because read drops what it has unpacked when it meets the cut.
            data: bytes = b"" if self._ended else self._inner.read1(most_bytes)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise OomwiseError(f"cannot read {self._name} ({error.strerror}): try a copy of it") from error
            if not isinstance(error, EOFError | OSError | zlib.error) and type(error).__name__ != "LZMAError":
                raise
            data, self.is_cut = b"", True
        self._ended = not data  # a terminal would wait for a second Ctrl-D
        if self._is_outermost:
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
    """`stream` is unpacked and starts at the first byte. It cannot seek. `encoding` is a log's."""

    kind: Literal["log", "snapshot"]
    name: str
    stream: BinaryIO
    encoding: str
    _readers: list[_Reader]

    @property
    def is_cut(self) -> bool:
        """Whether compressed data ended early. It is known once the stream has been read."""
        return any(reader.is_cut for reader in self._readers)

    def cut_error(self) -> OomwiseError:
        return OomwiseError(f"{self.name} is truncated or damaged before any error: copy or compress it again")


def _encoding(head: bytes) -> str:
    """It names the byte order, since a log is decoded in excerpts."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(head) / 4 and min(even_zeros, odd_zeros) < len(head) / 50:
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return "utf-8"


def _kind(head: bytes, encoding: str, name: str) -> Literal["log", "snapshot"]:
    for magic, problem in _REFUSALS:
        if re.match(magic, head, re.DOTALL):
            raise OomwiseError(f"{name} {problem}")
    if re.match(rb"\x80[\x02-\x05]", head):
        return "snapshot"
    # Zeros prove nothing: a log that was rotated under its writer starts with a run of them.
    text = (head if encoding == "utf-8" else head.decode(encoding, "replace").encode()).replace(b"\0", b"")
    if len(text) - len(text.translate(None, _BINARY_CONTROLS)) > _CONTROL_SHARE * len(text):
        raise OomwiseError(f"{name} is binary, and neither a log nor a snapshot: {_WANTED}")
    return "log"


def as_source(stream: BinaryIO, name: str) -> Source:
    readers = [_Reader(stream, name, is_outermost=True)]
    for _ in range(_MOST_PACKINGS):
        if packing := next((module for module, magic in _PACKINGS if re.match(magic, readers[-1].head)), None):
            try:
                unpacker = importlib.import_module(packing)
            except ImportError as error:
                raise OomwiseError(f"this Python has no {packing} module: unpack {name} first") from error
            readers.append(_Reader(unpacker.open(io.BufferedReader(readers[-1])), name))
    head = readers[-1].head
    encoding = _encoding(head)
    source = Source(_kind(head, encoding, name), name, io.BufferedReader(readers[-1]), encoding, readers)
    if not head:
        raise source.cut_error() if source.is_cut else OomwiseError(f"{name} is empty: {_WANTED}")
    return source


@contextlib.contextmanager
def open_source(path: Path | str) -> Iterator[Source]:
    """A file or a pipe; `-` is standard input."""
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
        except PermissionError as error:
            raise OomwiseError(f"cannot read {path} ({error.strerror}): check its permissions") from error
        except (FileNotFoundError, NotADirectoryError) as error:
            raise OomwiseError(f"{path} does not exist: check the path") from error
        except OSError as error:
            raise OomwiseError(f"cannot read {path} ({error.strerror}): check the path") from error
        yield as_source(file, str(path))
