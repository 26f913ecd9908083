"""Scratch folders, which go away with the processes that use them however oomwise ends."""

import contextlib
import functools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import psutil

from oomwise._base.errors import OomwiseError
from oomwise.supervise.trial_run import kernel
from oomwise.supervise.trial_run.processes import kill_users_of

PREFIX = "oomwise-scratch-"
_LOCK_NAME = "lock"
_LONGEST_PLACE = 45
LOCAL_DISKS = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "xfs", "zfs"}
_CALL = (
    "import importlib, json, sys; sys.path += json.loads(sys.argv[1]); "
    "getattr(importlib.import_module(sys.argv[2]), sys.argv[3])(*sys.argv[4:])"
)


def command_calling(function: Callable[..., object], *arguments: str) -> list[str]:
    """Returns a command that calls one of our functions, whatever its folder and Python's variables are."""
    paths = [str(Path(__file__).parents[3]), str(Path(psutil.__file__).parents[1])]
    names = function.__module__, function.__name__
    return [sys.executable, "-I", "-S", "-B", "-c", _CALL, json.dumps(paths), *names, *arguments]


def _temporary_folder() -> str:
    """The job's own TMPDIR may be beneath it, and a Unix socket's whole path has at most 107 bytes."""
    name = tempfile.gettempdir()
    return "/tmp" if len(name) > _LONGEST_PLACE and sys.platform == "linux" and os.access("/tmp", os.W_OK) else name


@functools.cache
def place_on_disk() -> Path | None:
    """Returns a folder for temporary files that is on a local disk, as an overlay's large files need."""
    with contextlib.suppress(OSError):
        mounts = kernel.read_mounts()
        for name in (_temporary_folder(), "/var/tmp", os.path.expanduser("~/.cache")):
            place = Path(name).resolve()
            if os.access(place, os.W_OK) and kernel.mount_of(place, mounts).kind in LOCAL_DISKS:
                return place
    return None


def place_for_scratch() -> Path:
    try:
        return place_on_disk() or Path(_temporary_folder()).resolve()
    except FileNotFoundError as error:
        raise OomwiseError("no temporary folder can be written to: free some disk space, or set TMPDIR") from error


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a new folder, and removes it at the end. Meanwhile, SIGTERM and SIGHUP raise SystemExit."""
    place = place_for_scratch()
    with _exiting_on_signals(), contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=place))
        try:
            if sys.platform != "win32":
                _sweep(place)
                stack.enter_context(_locked(folder))
                stack.enter_context(_discarded_after_a_kill(folder))
            yield folder
        finally:
            discard(str(folder))


def discard(name: str) -> None:
    """Kills the processes that use a scratch folder, and removes it."""
    kill_users_of(Path(name))
    for folder, children, _ in os.walk(name):  # an overlay leaves folders that not even their owner may enter
        for child in (os.path.join(folder, child) for child in children):
            if not os.path.islink(child):
                with contextlib.suppress(OSError):
                    os.chmod(child, stat.S_IRWXU)
    shutil.rmtree(name, ignore_errors=True)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    def leave(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [one for one in signal.Signals if is_main and one.name in ("SIGTERM", "SIGHUP")]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # `nohup` still holds
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def _discarded_after_a_kill(folder: Path) -> Iterator[None]:
    """Keeps a shell waiting on a pipe, which the system closes if we are killed. It then cleans up in our place."""
    command = ["/bin/sh", "-c", 'read _; [ -d "$0" ] && exec "$@"', str(folder), *command_calling(discard, str(folder))]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True):
        yield


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Marks the folder as in use. The lock gets its name only once it is held, so a sweep never finds it free."""
    import fcntl

    with open(folder / f"{_LOCK_NAME}.new", "wb") as lock:
        with contextlib.suppress(OSError):  # without locks, the folder is never swept
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, folder / _LOCK_NAME)
        yield


def _sweep(place: Path) -> None:
    """Discards the user's folders that nobody holds, as a kill of a whole container or job leaves them."""
    import fcntl

    for folder in place.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                with open(folder / _LOCK_NAME, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    discard(str(folder))
