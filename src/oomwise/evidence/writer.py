"""Writes a recording, with the standard library only.

Each process appends to its own file, unbuffered, so records survive SIGKILL and need no lock.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import socket
import tempfile
import time
from typing import Any

from oomwise._base.errors import say
from oomwise.evidence.records import KINDS

SUFFIX = ".oomwise.jsonl"

_KIND_OF_CLASS = {cls: name for name, cls in KINDS.items()}


@functools.cache
def _defaults(cls: type) -> list[tuple[str, object]]:
    return [
        (field.name, field.default if field.default_factory is dataclasses.MISSING else field.default_factory())
        for field in dataclasses.fields(cls)
    ]


def _non_default_fields(record: Any) -> dict[str, Any]:
    return {name: value for name, default in _defaults(record.__class__) if (value := getattr(record, name)) != default}


_encoder = json.JSONEncoder(separators=(",", ":"), default=_non_default_fields)


def encode(record: object) -> bytes:
    """Returns the record as one line of JSON."""
    return _encoder.encode({"kind": _KIND_OF_CLASS[type(record)], **_non_default_fields(record)}).encode() + b"\n"


def node_name() -> str:
    return socket.gethostname()


def write_failure_marker(launch_id: str) -> str:
    """Returns the path of the file that exists once a process of this launch has warned of a failed write."""
    return os.path.join(tempfile.gettempdir(), f"oomwise-{launch_id}.unwritable")


class RecordWriter:
    def __init__(self, folder: str, launch_id: str, role: str) -> None:
        self._folder = folder
        self._launch_id = launch_id
        node = re.sub(r"[^\w.-]", "_", node_name())
        self.stem = os.path.join(folder, f"{launch_id}-{role}-{node}-{os.getpid()}-{os.urandom(2).hex()}")
        self._descriptor: int | None = None
        self._identity = (0, 0)
        self.failed = False

    def write(self, record: Any) -> None:
        """Appends the record. If its `time` is None, that is set to now."""
        if self.failed:
            return
        if getattr(record, "time", 0) is None:
            record = dataclasses.replace(record, time=round(time.time(), 3))
        line = encode(record)
        try:
            descriptor = self._open()
            while line:
                line = line[os.write(descriptor, line) :]
        except OSError as error:
            if error.errno is None:  # raised by one of the job's signal handlers, not by the write
                raise
            self.failed = True
            self._warn_once(error)

    def _open(self) -> int:
        if self._descriptor is None or not self._owns_descriptor(self._descriptor):
            create = os.O_CREAT | os.O_EXCL if self._identity == (0, 0) else 0
            flags = os.O_WRONLY | os.O_APPEND | create | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(self.stem + SUFFIX, flags, 0o666)
            status = os.fstat(self._descriptor)
            self._identity = (status.st_dev, status.st_ino)
        return self._descriptor

    def _owns_descriptor(self, descriptor: int) -> bool:
        """Whether the descriptor is still our file's. A job can close it, and reuse the number for its own file."""
        try:
            status = os.fstat(descriptor)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) == self._identity

    def _warn_once(self, error: OSError) -> None:
        try:
            os.close(os.open(write_failure_marker(self._launch_id), os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return
        except OSError:
            pass
        say(f"warning: cannot write to {self._folder} ({error.strerror}); the job continues without being recorded")

    def close(self) -> None:
        if self._descriptor is not None and self._owns_descriptor(self._descriptor):
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
        self._descriptor = None
