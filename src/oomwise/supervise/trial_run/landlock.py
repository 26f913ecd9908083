"""Forbids a process and its descendants to write outside some folders, with Linux's Landlock."""

import contextlib
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

from oomwise.supervise.trial_run import kernel

FIRST_VERSION_WITH_TRUNCATE = 3
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REMOVE_AND_MAKE_FOLDERS = 1 << 4 | 1 << 7
_ASK_VERSION, _RULE_PATH_BENEATH = 1, 1
# CUDA names its threads through /proc, and shared memory is files in /dev/shm.
_SYSTEM_FOLDERS = (Path("/dev"), Path("/proc"))


def version() -> int:
    """Returns the version of Landlock's interface, or 0 if the system has none."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return kernel.call(kernel.LANDLOCK_CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def forbid_writes_outside(folders: Iterable[Path]) -> None:
    on_files = _WRITE_FILE | (_TRUNCATE if version() >= FIRST_VERSION_WITH_TRUNCATE else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | (_REFER if version() >= 2 else 0)
    ruleset = kernel.call(kernel.LANDLOCK_CREATE_RULESET, struct.pack("=Q", on_folders), 8, 0)

    def allow(rights: int, descriptor: int) -> None:
        kernel.call(kernel.LANDLOCK_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)

    for folder in _SYSTEM_FOLDERS:
        allow(on_folders & ~_REMOVE_AND_MAKE_FOLDERS, os.open(folder, os.O_PATH))
    for folder in folders:
        allow(on_folders, os.open(folder, os.O_PATH))
    for output in (1, 2):  # /dev/stdout may lead to a file; a pipe takes no rule, and needs none
        with contextlib.suppress(OSError):
            allow(on_files, output)
    kernel.give_up_new_privileges()
    kernel.call(kernel.LANDLOCK_RESTRICT_SELF, ruleset, 0)
