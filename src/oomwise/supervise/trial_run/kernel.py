"""Linux's system calls that the standard library lacks, and its table of mounts."""

import ctypes
import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

# These calls have the same number on every architecture that PyTorch runs on.
MOUNT_SETATTR, LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 442, 444, 445, 446
MOUNT_NAMESPACE, NETWORK_NAMESPACE, _USER_NAMESPACE = 0x20000, 0x40000000, 0x10000000
_PR_SET_NO_NEW_PRIVS = 38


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


def address_of(data: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


def give_up_new_privileges() -> None:
    """A process must do so before it restricts itself."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def unshare(namespace: int) -> bool:
    """Enters a new namespace. Returns whether that took a user namespace, in which the user keeps their own ids."""
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", namespace)
        return False
    except PermissionError:
        try:
            call("unshare", namespace | _USER_NAMESPACE)
        except OSError as error:  # `user.max_user_namespaces=0` gives the error of a full disk
            raise PermissionError(errno.EPERM, "user namespaces are not allowed") from error
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        if (file := Path("/proc/self", name)).exists():  # gVisor has no `setgroups`
            file.write_text(text)
    return True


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
