"""IPython: records each cell that runs out of memory, and frees what the shell keeps of earlier cells."""

import gc
import sys
import traceback
from typing import Any

from oomwise._base.oom_messages import oom_behind
from oomwise.probe import accelerators
from oomwise.probe.events import Probe, notify
from oomwise.probe.host_memory import HostMemory
from oomwise.probe.tracker import Tracker

_LAST_ERROR_NAMES = ("last_type", "last_value", "last_traceback", "last_exc")
_LAST_OUTPUT_NAMES = ("_", "__", "___")


def note_failed_cell(probe: Probe, error: BaseException | None) -> None:
    if error is not None and oom_behind(error) is not None:
        notify(Tracker.cell_failed, error, only=probe)


def take_inventory(probe: Probe) -> None:
    notify(Tracker.inventory_wanted, only=probe)


def clear_leftovers(shell: Any) -> dict[str, int]:
    """Drops the last traceback and the cached outputs, empties caches, and returns the bytes freed on each device."""
    before = _bytes_in_use()
    _forget_last_error(shell)
    if shell.displayhook.do_full_cache:
        # The shell's flush would also reset these names where the user has assigned them.
        own = {
            name: shell.user_ns[name]
            for name in _LAST_OUTPUT_NAMES
            if name in shell.user_ns and not any(shell.user_ns[name] is one for one in shell.user_ns["_oh"].values())
        }
        shell.displayhook.flush()
        shell.user_ns.update(own)
    # The shell also keeps each output among the names that it hides from `%who`.
    for name in [name for name in shell.user_ns_hidden if name.strip("_0123456789") == "" and name.startswith("_")]:
        if shell.user_ns.get(name) is not shell.user_ns_hidden[name]:
            shell.user_ns_hidden[name] = shell.user_ns.get(name) if name.strip("_") == "" else None
    gc.collect()
    for backend in accelerators.built_backends().values():
        if backend.is_initialized():
            backend.empty_cache()
    after = _bytes_in_use()
    return {device: max(0, size_bytes - after.get(device, 0)) for device, size_bytes in before.items()}


def _forget_last_error(shell: Any) -> None:
    """Drops the last error, and clears its frames, since the shell's formatters keep the traceback too."""
    errors, seen = [getattr(sys, "last_value", None)], set()
    while errors:
        if (error := errors.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            errors += [error.__cause__, error.__context__]
            traceback.clear_frames(error.__traceback__)
            for frame, _ in traceback.walk_tb(error.__traceback__):
                frame.f_locals  # noqa: B018  before Python 3.13, reading it empties the frame's copy of them
    for name in _LAST_ERROR_NAMES:
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None


def _bytes_in_use() -> dict[str, int]:
    level, _ = HostMemory().read(with_heap=True)
    in_use = {"host": level.allocated or level.reserved or 0}
    for kind, backend in accelerators.built_backends().items():
        for device, level, _ in accelerators.CachingAllocator(kind, backend, lambda _: None).read(rescan=True):
            in_use[device] = level.allocated or 0
    return in_use
