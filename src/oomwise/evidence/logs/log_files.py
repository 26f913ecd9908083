"""Finds the logs in a folder, and pairs each job's standard output with its standard error."""

import os
import re
from collections.abc import Iterable, Iterator

# torchrun's --log-dir has RUN/attempt_0/RANK/stderr.log.
_DEEPEST_FOLDER = 3
_COMPRESSION = r"(?:\.(?:gz|bz2|xz))?$"
_LOG_NAME = rf"(?i)(?:\.(?:log(?:\.\d+)?|out|err|[oe]\d+(?:[.-]\d+)?)|(?:^|[._-])std(?:out|err)){_COMPRESSION}"
_STREAM = r"(?i)(?<![a-z])(?:std)?(?:out(?:put)?|err(?:or)?)(?![a-z])|(?<=\.)[oe](?=\d)|\.(?:gz|bz2|xz)$"


def _is_log(name: str, depth: int) -> bool:
    # Further down, text files are far more often data than logs.
    is_text = re.search(rf"(?i)\.txt{_COMPRESSION}", name) and (depth == 0 or re.search("(?i)log|std", name))
    return bool(is_text or re.search(_LOG_NAME, name))


def logs_in(folder: str) -> Iterator[str]:
    """Yields the files that are named like logs. Source code and documents are left out, since they quote errors."""
    for parent, folders, names in os.walk(folder):
        depth = 0 if parent == folder else os.path.relpath(parent, folder).count(os.sep) + 1
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders
        goes_deeper = depth < _DEEPEST_FOLDER and not is_environment
        folders[:] = sorted(name for name in folders if goes_deeper and not name.startswith("."))
        paths = (os.path.normpath(os.path.join(parent, name)) for name in sorted(names) if _is_log(name, depth))
        yield from filter(os.path.isfile, paths)


def group_by_job(paths: Iterable[str]) -> list[list[str]]:
    """Groups the files whose names differ only in the stream, such as slurm-7.out and slurm-7.err."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path in {os.path.abspath(path): path for path in paths}.values():
        folder, name = os.path.split(os.path.abspath(path))
        groups.setdefault((folder, re.sub(_STREAM, "", name)), []).append(path)
    return list(groups.values())
