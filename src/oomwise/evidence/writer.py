"""Appends records to a file of its own, so that they survive SIGKILL and need no lock."""

import contextlib
import dataclasses
import os
import re
import socket
import tempfile
import time
from typing import Any

from oomwise._base.errors import say
from oomwise.evidence.codec import encode

SUFFIX = ".oomwise.jsonl"


def node_name() -> str:
    return socket.gethostname()


def launch_id_at(unix_time: float) -> str:
    """The start of a launch's id, so that ids sort by time."""
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime(unix_time))}.{int(unix_time % 1 * 10**6):06d}"


def write_failure_marker(launch_id: str) -> str:
    """A file whose existence says that some process of this launch could not record, and has said so."""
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
        """A record whose `time` is None gets the present."""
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
            if error.errno is None:  # not the system's: a signal handler of the job raised it
                raise
            self.failed = True
            self._warn_once(error)

    def _open(self) -> int:
        if self._descriptor is None or not self._owns_descriptor():
            create = os.O_CREAT | os.O_EXCL if self._identity == (0, 0) else 0
            flags = os.O_WRONLY | os.O_APPEND | create | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(self.stem + SUFFIX, flags, 0o666)
            status = os.fstat(self._descriptor)
            self._identity = (status.st_dev, status.st_ino)
        return self._descriptor

    def _owns_descriptor(self) -> bool:
        """A job that closes every descriptor may have given our number to a file of its own."""
        if self._descriptor is None:
            return False
        try:
            status = os.fstat(self._descriptor)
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
        say(f"warning: cannot write to {self._folder} ({error.strerror}); the job goes on, and the recording ends here")

    def close(self) -> None:
        if self._descriptor is not None and self._owns_descriptor():
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
        self._descriptor = None
