"""Measures shared memory that is held by descriptor. A batch that waits in a DataLoader's queue is mapped nowhere."""

import contextlib
import os
from collections.abc import Iterable

_BLOCK_BYTES = 512
_UNLINKED_SHARED = ("/dev/shm/", "/memfd:")


def descriptor_bytes(pids: Iterable[int]) -> int:
    """Returns the size of the unnamed shared files that these processes have open, each counted once."""
    sizes: dict[tuple[int, int], int] = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(f"/proc/{pid}/fd")):
                with contextlib.suppress(OSError):
                    target = os.readlink(entry.path)
                    if target.startswith(_UNLINKED_SHARED) and target.endswith(" (deleted)"):
                        status = os.stat(entry.path)
                        sizes[status.st_dev, status.st_ino] = status.st_blocks * _BLOCK_BYTES
    return sum(sizes.values())
