"""Lists the files that a trial run has written or removed, from its layers or its copy of the project."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from oomwise.supervise.trial_run.project_copy import COPY_NAME

ORIGIN_SUFFIX = ".origin"


def _files_under(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for folder, children, names in os.walk(top):
        children[:] = [name for name in children if name != "__pycache__"]  # bytecode follows the edited source
        yield from (Path(folder, name) for name in names)


def _is_untouched(status: os.stat_result, original: Path) -> bool:
    """A copy that was made beforehand has its original's size and time. A mount point has no rights but reading."""
    try:
        earlier = original.stat()
    except OSError:
        return False
    is_mount_point = not status.st_size and stat.S_IMODE(status.st_mode) == stat.S_IRUSR
    return is_mount_point or (earlier.st_size, earlier.st_mtime_ns) == (status.st_size, status.st_mtime_ns)


def written_files(scratch: Path, layers: Path | None, left_out: Sequence[Path]) -> dict[Path, Path | None]:
    tops = {scratch / COPY_NAME: Path(scratch.anchor)}
    if layers is not None:
        tops |= {link.with_suffix(""): link.readlink() for link in layers.glob(f"*{ORIGIN_SUFFIX}")}
    written: dict[Path, Path | None] = {}
    for top, origin in tops.items():
        for file in _files_under(top):
            path, status = origin / file.relative_to(top), file.lstat()
            if any(map(path.is_relative_to, left_out)):
                continue
            if stat.S_ISCHR(status.st_mode):  # how an overlay marks what was removed
                written[path] = None
            elif stat.S_ISREG(status.st_mode) and os.access(file, os.R_OK) and not _is_untouched(status, path):
                written[path] = file
    return written
