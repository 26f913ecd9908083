"""Writes a patch to the user's files."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from oomwise._base.errors import OomwiseError
from oomwise.source.reach import SourceEdit

_WAY_OUT = "Nothing was written"


def apply_edits(edit: SourceEdit) -> None:
    """Prepares every file before it replaces the first, so that a full disk or a refusal changes none."""
    with contextlib.ExitStack() as stack:
        prepared: dict[Path, str] = {}
        for path, data in edit.after.items():
            try:
                is_new = path not in edit.before
                if path.exists() if is_new else path.read_bytes() != edit.before[path]:
                    raise OomwiseError(f"{path.name} has changed since it was run. {_WAY_OUT}: run `oomwise fix` again")
                if not (is_new or os.access(path, os.W_OK)):
                    raise OomwiseError(f"{path.name} is read-only. {_WAY_OUT}: make it writable, or use the diff")
                place = next(one for one in path.parents if one.exists())
                prepared[path] = stack.enter_context(tempfile.TemporaryDirectory(prefix=".oomwise-", dir=place))
                with open(copy := Path(prepared[path], path.name), "wb") as new:
                    new.write(data)
                    new.flush()
                    os.fsync(new.fileno())
                if not is_new:
                    shutil.copymode(path, copy)
                with contextlib.suppress(OSError, AttributeError):  # root must not take a user's file
                    os.chown(copy, path.stat().st_uid, path.stat().st_gid)
            except OSError as error:
                raise OomwiseError(f"cannot write {path.name} ({error.strerror}). {_WAY_OUT}: use the diff") from error
        for path, folder in prepared.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(Path(folder, path.name), path)
