"""Lists the files and links that a trial run has written or removed, from its layers and its copy of the project."""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from oomwise.supervise.trial_run.project_copy import COPY_NAME

ORIGIN_SUFFIX = ".origin"
_FIRST_STATE_NAME = "copy.json"

# For each path, a file or link with its new content, or None if it was removed.
Written = dict[Path, Path | None]


def _entries_under(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for folder, children, names in os.walk(top):
        children[:] = [name for name in children if name != "__pycache__"]  # bytecode follows the edited source
        yield from (Path(folder, name) for name in (*children, *names))


def _has_content(entry: Path) -> bool:
    return entry.is_symlink() or (entry.is_file() and os.access(entry, os.R_OK))


def _state_of_copy(scratch: Path) -> dict[str, list[int]]:
    statuses = ((entry, entry.lstat()) for entry in _entries_under(scratch / COPY_NAME) if _has_content(entry))
    return {str(entry): [status.st_ino, status.st_size, status.st_mtime_ns] for entry, status in statuses}


def remember_copy(scratch: Path) -> None:
    (scratch / _FIRST_STATE_NAME).write_text(json.dumps(_state_of_copy(scratch)))


def _written_in_copy(scratch: Path) -> Written:
    first, last = json.loads((scratch / _FIRST_STATE_NAME).read_text()), _state_of_copy(scratch)
    changed = (Path(name) for name in first | last if first.get(name) != last.get(name))
    return {scratch.anchor / one.relative_to(scratch / COPY_NAME): one if str(one) in last else None for one in changed}


def _is_untouched(entry: Path, original: Path) -> bool:
    """A copy that was made beforehand has its original's size and time. A mount point has no rights but reading."""
    with contextlib.suppress(OSError):
        if entry.is_symlink():
            return entry.readlink() == original.readlink()
        status, earlier = entry.stat(), original.stat()
        is_mount_point = not status.st_size and stat.S_IMODE(status.st_mode) == stat.S_IRUSR
        return is_mount_point or (earlier.st_size, earlier.st_mtime_ns) == (status.st_size, status.st_mtime_ns)
    return False


def _is_replaced(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(os.getxattr(folder, one) == b"y" for one in os.listxattr(folder) if one.endswith("overlay.opaque"))
    return False


def _written_in_layer(layer: Path, origin: Path) -> Written:
    written: Written = {}
    for entry in _entries_under(layer):
        path = origin / entry.relative_to(layer)
        if stat.S_ISCHR(entry.lstat().st_mode):  # how an overlay marks what was removed
            written[path] = None
        elif _has_content(entry):
            written |= {} if _is_untouched(entry, path) else {path: entry}
        elif _is_replaced(entry):
            lost = (one for one in _entries_under(path) if not os.path.lexists(entry / one.relative_to(path)))
            written |= dict.fromkeys(lost)
    return written


def written_files(scratch: Path, layers: Path | None) -> Written:
    written = _written_in_copy(scratch) if (scratch / _FIRST_STATE_NAME).exists() else {}
    for link in layers.glob(f"*{ORIGIN_SUFFIX}") if layers else ():
        written |= _written_in_layer(link.with_suffix(""), link.readlink())
    return written
