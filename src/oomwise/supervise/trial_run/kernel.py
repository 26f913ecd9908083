"""Linux's system calls that the standard library lacks, and its table of mounts."""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

# These calls have the same number on every architecture that PyTorch runs on.
MOUNT_SETATTR, LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 442, 444, 445, 446


class Mount(NamedTuple):
    kind: str
    is_writable: bool


def call(function: str | int, *arguments: int | str | bytes | Path | None) -> int:
    """Calls a function of the C library by name, or a system call by number. Raises OSError if it fails."""
    libc = ctypes.CDLL(None, use_errno=True)
    name, given = (function, arguments) if isinstance(function, str) else ("syscall", (function, *arguments))
    converted = [ctypes.c_long(one or 0) if one is None or isinstance(one, int) else os.fsencode(one) for one in given]
    if (result := int(getattr(libc, name)(*converted))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def read_mounts() -> dict[Path, Mount]:
    """Returns the topmost mount at each mount point."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        own, _, filesystem = line.partition(b" - ")
        point, options = own.split(b" ")[4:6]
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
        mounts[Path(os.fsdecode(point))] = Mount(os.fsdecode(filesystem.split()[0]), options.startswith(b"rw"))
    return mounts


def mount_of(path: Path, mounts: dict[Path, Mount]) -> Mount:
    """Returns the mount that holds a resolved path. Inside a chroot, the root's may not be listed."""
    return next((mounts[one] for one in (path, *path.parents) if one in mounts), Mount("unknown", True))
