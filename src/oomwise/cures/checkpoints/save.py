"""`oomwise.save_checkpoint`: writes to a temporary file beside the target, and then renames it."""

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
from oomwise.cures.checkpoints import read_options, sharded, state_of

_PARTIAL_SUFFIX = ".oomwise-partial"
_ABANDONED_AFTER_S = 3600


class CheckpointNotSaved(OomwiseError, OSError):
    """The write failed. This is an OSError too, as any other failed write is."""


def save_checkpoint(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None, /, **objects: Any) -> None:
    """Save each object's `state_dict()`, or the value itself, to a file that `torch.load` can read.

    The previous checkpoint stays intact until the new one is complete. The option `sync`, true by default, waits for
    the disk, so that this holds after a power cut too. A sharded model goes to a folder, and every rank must call this.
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
    content = _nested_state(objects)
    try:
        _write(target, content, sync)
    except (OSError, RuntimeError) as error:
        # After a failed write, torch cannot close the file either, and raises a RuntimeError on top.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        kept = "; the previous checkpoint is intact" if target.exists() else ""
        failure = CheckpointNotSaved(f"cannot write {path} ({cause.strerror}){kept}: free space, or save elsewhere")
        failure.errno = cause.errno
        raise failure from cause
    find_unsafe = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", None)
    if unsafe := find_unsafe and find_unsafe(target):
        warnings.warn(f"oomwise: {path} contains {unsafe[0]}, so it loads only with weights_only=False", stacklevel=2)


def _nested_state(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_nested_state, value))
    if type(value) is dict:
        return {key: _nested_state(one) for key, one in value.items()}
    return state_of(value)


def _write(target: Path, content: dict[str, Any], sync: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    partial = target.with_name(f".{_host()}-{os.getpid()}-{threading.get_ident()}{_PARTIAL_SUFFIX}")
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
    """Removes the temporary files of saves that were killed. For those of another machine, only their age can tell."""
    for path in folder.glob(f".*-*-*{_PARTIAL_SUFFIX}"):
        host, pid = path.name[1:].split("-")[:2]
        with contextlib.suppress(OSError, ValueError):
            has_ended = host == _host() and os.path.isdir("/proc/self") and not os.path.exists(f"/proc/{int(pid)}")
            if has_ended or time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                path.unlink()
