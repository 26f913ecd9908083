"""Calls a function right after the job has imported a module, without importing it ourselves."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from oomwise._base.errors import OomwiseError

Callback = Callable[[ModuleType], object]


class _ImportWatcher:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callback]] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another import hook may hand the search back to us.
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None:
            with contextlib.suppress(AttributeError):  # a loader that cannot be patched goes unwatched
                self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: Any, name: str) -> None:
        """Runs the callbacks after the loader has run the module. Replacing the loader would show in `__spec__`."""
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != name:
                execute(module)
                return
            with contextlib.suppress(AttributeError):
                del loader.exec_module
            execute(module)
            for callback in self.waiting.pop(name, []):
                _call(callback, module)

        loader.exec_module = exec_module


_watcher = _ImportWatcher()


def _call(callback: Callback, module: ModuleType) -> None:
    try:
        callback(module)
    except Exception as error:
        problem = str(error) if isinstance(error, OomwiseError) else f"cannot watch {module.__name__} ({error!r})"
        with contextlib.suppress(Exception):
            sys.stderr.write(f"oomwise: warning: {problem}; the job goes on\n")


def when_imported(name: str, callback: Callback) -> None:
    """Calls `callback` with the module once it is imported, which may be now. An error in it is only a warning."""
    if name in sys.modules and name not in _watcher.waiting:
        _call(callback, sys.modules[name])
        return
    expect(name)
    _watcher.waiting[name].append(callback)


def expect(name: str) -> None:
    """Watches the module's import from its start, so that a callback added halfway waits for its end."""
    _watcher.waiting.setdefault(name, [])
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
