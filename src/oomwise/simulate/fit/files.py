"""Keeps a rehearsal from changing the user's files. Standard library only.

A write to an existing file goes to a copy. A new file is made where the script wants it, since native code may read it
back, and is listed in a journal so that `fit` can remove it at the end.
"""

import builtins
import functools
import io
import json
import os
import re
import shutil
import sys
from typing import Any

from oomwise._base.import_hooks import when_imported
from oomwise._base.patching import Function, Patches
from oomwise._base.sizes import MIB
from oomwise.evidence.rehearsal import JOURNAL_NAME

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LARGEST_COPY_BYTES = 256 * MIB
# Functions that write in native code, with the position and name of their path.
_NATIVE_WRITERS = {
    "torch.jit": [("save", 1, "f"), ("RecursiveScriptModule.save", 1, "f")],
    "torch.export": [("save", 1, "f")],
    "safetensors.numpy": [("save_file", 1, "filename")],
    "pyarrow.parquet": [("ParquetWriter.__init__", 1, "where")],
    "tokenizers": [("Tokenizer.save", 1, "path")],
    "cv2": [("imwrite", 0, "filename")],
}
_AUDITED_PATHS = {"os.remove": (0,), "os.rmdir": (0,), "os.rename": (0, 1), "os.truncate": (0,)}


def _unguarded() -> re.Pattern[str]:
    """Matches the paths that may be written: devices, and the downloads and bytecode that are worth keeping."""
    variable = os.environ.get
    cache = variable("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    hub = variable("HF_HUB_CACHE", os.path.join(variable("HF_HOME", os.path.join(cache, "huggingface")), "hub"))
    torch_hub = os.path.join(variable("TORCH_HOME", os.path.join(cache, "torch")), "hub")
    folders = "|".join(re.escape(os.path.realpath(folder)) for folder in (hub, torch_hub))
    return re.compile(rf"\A/(?:dev/(?!shm/)|proc/)|(?:\A(?:{folders})|[/\\]__pycache__)(?:[/\\]|\Z)")


_UNGUARDED = _unguarded()


def _absolute(path: object) -> str | None:
    """Returns the path with its folder resolved, but not its last part, so that a link stands for itself."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return None
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


class FileGuard:
    def __init__(self, folder: str) -> None:
        self._folder = os.path.realpath(folder)
        self._journal = os.open(os.path.join(folder, JOURNAL_NAME), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._made = {self._folder}
        self._copies: dict[str, str] = {}
        self._not_deleted: set[str] = set()
        self._patches = Patches()

    def install(self) -> None:
        wrap = self._patches.wrap
        wrap(builtins, "open", self._open, io)
        wrap(os, "open", self._open_descriptor)
        wrap(os, "mkdir", self._make_folder)
        for name in ("rename", "replace"):
            wrap(os, name, self._rename)
        for name in ("link", "symlink"):
            wrap(os, name, self._link)
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (os, "truncate"), (shutil, "rmtree")):
            wrap(owner, name, self._destroy)
        when_imported("sqlite3", lambda module: wrap(module, "connect", self._connect, module.dbapi2))
        for module_name, writers in _NATIVE_WRITERS.items():
            when_imported(module_name, functools.partial(self._follow_writers, writers))
        when_imported("h5py", lambda module: wrap(module.File, "__init__", self._open_hdf5))
        sys.addaudithook(self._audit)

    def _follow_writers(self, writers: list[tuple[str, int, str]], module: object) -> None:
        for path, position, keyword in writers:
            *classes, name = path.split(".")
            owner = functools.reduce(getattr, classes, module)
            self._patches.wrap(owner, name, functools.partial(self._write_natively, position, keyword))

    def _write_natively(self, position: int, keyword: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if position < len(args):
            args = (*args[:position], self.for_writing(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = self.for_writing(kwargs[keyword])
        return original(*args, **kwargs)

    def _open_hdf5(
        self, original: Function, file: object, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        name = self.for_reading(name) if mode == "r" else self.for_writing(name, keeps_content=mode != "w")
        original(file, name, mode, *args, **kwargs)

    def _link(self, original: Function, source: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_protected(_absolute(path)):
            self._note_made(_absolute(path))
            original(source, path, *args, **kwargs)

    def _is_protected(self, path: str | None) -> bool:
        if path is None or _UNGUARDED.search(path) or not os.path.lexists(path):
            return False
        while path not in self._made:
            if path == (path := os.path.dirname(path)):
                return True
        return False

    def _note_made(self, path: str | None) -> None:
        if path is not None and not os.path.lexists(path) and not _UNGUARDED.search(path):
            self._made.add(path)
            os.write(self._journal, f"{json.dumps(path)}\n".encode())

    def for_reading(self, path: Any) -> Any:
        """Returns the path of the rehearsal's copy of the file if there is one, and otherwise `path`."""
        is_copied = self._copies and (name := _absolute(path)) and os.path.realpath(name) in self._copies
        return self._copies[os.path.realpath(path)] if is_copied else path

    def for_writing(self, path: Any, keeps_content: bool = False) -> Any:
        """Returns the path to write to: a copy's for a file of the user's, and otherwise `path`."""
        name = _absolute(path)
        if name is None or _UNGUARDED.search(name):
            return path
        name = os.path.realpath(name)
        if name not in self._copies and self._is_protected(name) and os.path.isfile(name):
            copy = os.path.join(self._folder, f"{os.getpid()}-{len(self._copies)}-{os.path.basename(name)[-99:]}")
            if keeps_content and os.path.getsize(name) <= _LARGEST_COPY_BYTES:
                shutil.copyfile(name, copy)
            self._copies[name] = copy
        self._note_made(name)
        return self._copies.get(name, path)

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode).isdisjoint("wxa+"):
            file = self.for_reading(file)
        elif not (args[5:] or kwargs.get("opener")):  # an opener goes through `os.open`
            file = self.for_writing(file, keeps_content="w" not in mode)
        return original(file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self.for_writing(path, not flags & os.O_TRUNC) if flags & _WRITE_FLAGS else self.for_reading(path)
        return original(path, flags, *args, **kwargs)

    def _connect(self, original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
        if database not in ("", ":memory:"):
            path = os.fsdecode(database)
            database = self.for_writing(path.removeprefix("file:").partition("?")[0], keeps_content=True)
        return original(database, *args, **kwargs)

    def _make_folder(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        name = _absolute(path) or ""
        if not (os.path.isdir(name) and any(f"{name}{os.sep}".startswith(one + os.sep) for one in self._not_deleted)):
            self._note_made(name)
            original(path, *args, **kwargs)

    def _destroy(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        name = _absolute(path)
        if name is not None and kwargs.get("dir_fd") is None and self._is_protected(name):
            self._not_deleted.add(name)
        else:
            original(path, *args, **kwargs)

    def _rename(self, original: Function, source: Any, target: Any, **kwargs: Any) -> None:
        source_name, target_name = _absolute(source), _absolute(target)
        if self._is_protected(source_name):
            self._not_deleted.add(source_name or "")
        elif not (self._is_protected(target_name) and os.path.isdir(target)):
            target = self.for_writing(target)
            for name in [name for name in self._made if name.startswith(f"{source_name}{os.sep}")]:
                self._note_made(f"{target_name}{name.removeprefix(source_name or '')}")
            (shutil.move if self.for_reading(target_name) != target_name else original)(source, target)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Refuses a change that bypassed the wrappers, through a function that was imported before them."""
        if event == "open" and args[2] & _WRITE_FLAGS and not args[2] & os.O_EXCL:
            names = [name for name in [_absolute(args[0])] if name and os.path.isfile(name)]
        elif (event in _AUDITED_PATHS and args[-1] in (-1, None)) or event == "os.truncate":
            names = [name for position in _AUDITED_PATHS[event] if (name := _absolute(args[position]))]
        else:
            return
        for name in filter(self._is_protected, names):
            raise PermissionError(f"oomwise fit protects your files, and stopped the script from changing {name}")
