"""Turns a failed allocation into evidence."""

import contextlib
import os
import pickle
import time
import traceback
from types import FrameType

from oomwise._torch import private_api
from oomwise.probe import accelerators

_FREE_SNAPSHOTS = 3
_SNAPSHOT_GAP_S = 600.0


def unwound_frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


class Snapshots:
    """Saves the allocator's state beside the recording. A job that catches its OOMs can have thousands."""

    def __init__(self, stem: str) -> None:
        self._stem = stem
        self._count = 0
        self._saved_at = 0.0

    def save(self, kind: str, always: bool = False) -> str | None:
        backend = accelerators.built_backends().get(kind)
        is_too_soon = self._count >= _FREE_SNAPSHOTS and time.monotonic() - self._saved_at < _SNAPSHOT_GAP_S
        if backend is None or not backend.is_initialized() or (is_too_soon and not always):
            return None
        snapshot = private_api.allocator_snapshot(backend)
        if snapshot is None:
            return None
        self._count, self._saved_at = self._count + 1, time.monotonic()
        path = f"{self._stem}-{kind}-{self._count}.snapshot.pickle"
        with contextlib.suppress(OSError), open(path, "xb") as file:
            pickle.dump(snapshot, file, protocol=4)  # PyTorch's viewer cannot read protocol 5
            return os.path.basename(path)
        return None
