"""`oomwise.save_checkpoint`"""

import contextlib
import os
import re
import shutil
import socket
import threading
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise.cures.checkpoints import sharded
from oomwise.cures.checkpoints.options import read_options

_PARTIAL = ".oomwise-partial"
_ABANDONED_AFTER_S = 3600


class NotSaved(OomwiseError, OSError):
    """Also an OSError, as a failed write is anywhere else."""


def save_checkpoint(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None, /, **objects: Any) -> None:
    """Write each object's `state_dict()`, or the value itself, as a file that `torch.load` reads.

    The last checkpoint stays whole until the new one is. Sharded state goes to a folder, and every rank must call this.
    The option `sync`, true by default, waits for the disk, so that a power cut leaves one of them whole too.
    """
    sync = read_options(options, sync=True)["sync"]
    if not objects:
        raise OomwiseError("nothing to save: pass objects by name, as in save_checkpoint(path, model=model)")
    target = Path(path).resolve()
    if sharded.has_sharded_state(objects):
        sharded.save(target, objects)
        return
    if target.exists() and not target.is_file():
        raise OomwiseError(f"{path} is not a regular file: pass the name of the file to write")
    content = {key: _state_of(value) for key, value in objects.items()}
    try:
        _write(target, content, sync)
    except (OSError, RuntimeError) as error:
        # torch's writer raises an error of its own when it then fails to close the file.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kept = "; the last checkpoint is whole" if target.exists() else ""
        failure = NotSaved(f"cannot write {path} ({cause.strerror}){kept}: make room, or save elsewhere")
        failure.errno = cause.errno
        raise failure from cause
    find_unsafe = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", None)
    if unsafe := find_unsafe and find_unsafe(target):
        warnings.warn(f"oomwise: {path} holds a {unsafe[0]}, so loading it needs weights_only=False", stacklevel=2)


def _state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if type(value) in (list, tuple):
        return type(value)(map(_state_of, value))
    if type(value) is dict:
        return {key: _state_of(one) for key, one in value.items()}
    return value.state_dict() if hasattr(value, "state_dict") else value


def _write(target: Path, content: dict[str, Any], sync: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    partial = target.with_name(f".{_host()}-{os.getpid()}-{threading.get_ident()}{_PARTIAL}")
    try:
        with open(partial, "wb") as file:
            torch.save(content, file)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _host() -> str:
    return re.sub(r"\W", "_", socket.gethostname())


def _remove_abandoned(folder: Path) -> None:
    """What a kill left halfway. On another machine, only its age tells."""
    for path in folder.glob(f".*-*-*{_PARTIAL}"):
        host, pid = path.name[1:].split("-")[:2]
        with contextlib.suppress(OSError, ValueError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S or (host == _host() and _has_ended(int(pid))):
                path.unlink()


def _has_ended(pid: int) -> bool:
    return os.path.isdir("/proc/self") and not os.path.exists(f"/proc/{pid}")
