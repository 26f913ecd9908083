"""Makes the user's own copies of files and folders that they may write to, but that are another user's or group's."""

import collections
import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from oomwise._base.sizes import MIB

_MOST_ENTRIES_PER_SEARCH = 2000
_MOST_ENTRIES_PER_FOLDER = 200
_MOST_COPIED_BYTES = 64 * MIB


def foreign_paths(starts: Sequence[Path]) -> list[Path]:
    """Returns the foreign paths near `starts` that a write may have to copy, with all their parents, parents first."""
    own, found, bytes_left = (os.geteuid(), os.getegid()), set(), _MOST_COPIED_BYTES
    for start in dict.fromkeys(starts):
        found |= {folder for folder in (start, *start.parents) if os.path.isdir(folder)}
        queue, entries_left = collections.deque([str(start)]), _MOST_ENTRIES_PER_SEARCH
        while queue and (entries_left := entries_left - 1):
            with contextlib.suppress(OSError):
                status = os.lstat(path := queue.popleft())
                is_folder = stat.S_ISDIR(status.st_mode)
                is_wanted = is_folder or (stat.S_ISREG(status.st_mode) and status.st_size <= bytes_left)
                if is_wanted and (status.st_uid, status.st_gid) != own and os.access(path, os.W_OK):
                    found |= {Path(path), *Path(path).parents}
                    bytes_left -= 0 if is_folder else status.st_size
                if is_folder and len(queue) < entries_left:
                    with os.scandir(path) as entries:
                        queue += (entry.path for entry in itertools.islice(entries, _MOST_ENTRIES_PER_FOLDER))
    return sorted(found)


def copy_access(path: Path, copy: Path) -> None:
    """Gives the user the rights to their copy that they have to the original, and keeps its times."""
    status = path.stat()
    rights = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(path, right))
    mode = stat.S_IMODE(status.st_mode)
    copy.chmod(mode if status.st_uid == os.geteuid() else mode & ~stat.S_IRWXU | rights << 6)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def copy_for_writing(path: Path, copy: Path, largest_bytes: int) -> bool:
    """Copies a small, regular file that the user may write to. Returns whether it is one."""
    if not (os.access(path, os.R_OK | os.W_OK) and path.is_file() and path.stat().st_size <= largest_bytes):
        return False
    shutil.copyfile(path, copy)
    copy_access(path, copy)
    return True
