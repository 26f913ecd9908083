"""What the user is told about a trial run's guards: before it starts, and when they make the job fail."""

import contextlib
import errno
import os
import re

from oomwise.supervise.trial_run import landlock, running
from oomwise.supervise.trial_run.access import Access
from oomwise.supervise.trial_run.surroundings import SHARED_MEMORY

# What running programs share there is not anybody's data.
_RUNTIME_OBJECT = re.compile(r"sem\.|torch_\d|nccl-|cuda\.shm|__KMP_|psm_|pulse-shm")
_UNREACHED = re.compile(
    r"Network is unreachable|Connection refused|Temporary failure in name resolution|Could not resolve host"
    r"|MlflowException",
    re.I,
)
_COPY = "so the script runs in a copy of this folder, where files over 1 MiB and large folders are links"


def unguarded(may_use_network: bool) -> list[str]:
    """Returns what a trial run could change on this system, other than by the user's wish."""
    files, found = running.best_guard(), []
    if files.mechanism == "none":
        found.append("your files")
    elif files.mechanism == "landlock" and (name := _data_in_shared_memory()):
        found.append(f"the files in {SHARED_MEMORY}, such as {name}")
    if not may_use_network and running.best_network_guard(files) == "none":
        found.append("the network")
    return found


def _data_in_shared_memory() -> str | None:
    with contextlib.suppress(OSError):
        names = (name for name in sorted(os.listdir(SHARED_MEMORY)) if not _RUNTIME_OBJECT.match(name))
        return next((name for name in names if os.access(SHARED_MEMORY / name, os.W_OK)), None)
    return None


def guard_warnings(may_use_network: bool) -> list[str]:
    """Returns what is forbidden or unguarded, to print before the run."""
    mechanism, warnings = running.best_guard().mechanism, []
    if names := unguarded(may_use_network):
        warnings.append(f"this system cannot guard {' or '.join(names)}")
    if mechanism == "none":
        warnings.append(f"no file is guarded, {_COPY}. A write through those or outside it changes your real files")
    elif mechanism == "landlock":
        truncate = "truncate(), " if landlock.version() < landlock.FIRST_VERSION_WITH_TRUNCATE else ""
        warnings.append(
            f"an overlay is not allowed here, {_COPY}. A write through those links or outside this folder fails "
            f"with PermissionError. Only {truncate}files in /dev/shm, and files' permissions and times are unguarded"
        )
    if may_use_network:
        warnings.append(
            "with --network, what the script sends is real, and so is all that Slurm, Docker or Ray runs for it"
        )
    return [f"warning: {one}" for one in warnings]


def way_out_of(error: str, access: Access) -> str | None:
    """Returns what to do about a job's failure, if a guard may have caused it."""
    files, refused = running.best_guard(), access.refused
    if files.mechanism == "overlay" and os.strerror(errno.EROFS) in error:
        return "that folder is read-only in a trial run. Name it in the command, or write to this folder"
    if files.mechanism == "overlay" and os.strerror(errno.EBUSY) in error:
        return "a trial run cannot remove or replace that file or folder, since it is a mount there"
    if files.mechanism == "landlock" and f"[Errno {errno.EACCES}]" in error:
        return "here a trial run can write only to this folder, by relative paths, and to TMPDIR"
    if refused:
        return f"a trial run may only download, and {refused[-1]} was refused. If the job needs that, add --network"
    if _UNREACHED.search(error) and not access.may_use_network and running.best_network_guard(files) != "none":
        return "a trial run may only download, and reach servers that it starts. If the job needs more, add --network"
    return None
