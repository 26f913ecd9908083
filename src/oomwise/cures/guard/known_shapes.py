"""Remembers which shapes did not fit, so that one at least as large is not even tried."""

import time
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from oomwise._torch import tree
from oomwise.cures.guard.layouts import shape_of

_MOST_ENTRIES = 128
# Memory can come back, as when another process leaves the device.
_REMEMBERED_S = 600.0


class Size(NamedTuple):
    kind: Hashable
    dimensions: tuple[int, ...]


def size_of(identity: Hashable, batch: Any) -> Size:
    """A word at the top of a batch is taken to name its task."""
    leaves = [(path, leaf, shape_of(leaf)) for path, leaf in tree.leaves(batch)]
    structure = tuple(
        (path, leaf if len(path) == 1 and isinstance(leaf, str) else len(shape)) for path, leaf, shape in leaves
    )
    return Size((identity, structure), tuple(size for _, _, shape in leaves for size in shape))


class KnownShapes:
    def __init__(self) -> None:
        self._failures: deque[tuple[Size, int, float]] = deque(maxlen=_MOST_ENTRIES)

    def __bool__(self) -> bool:
        return bool(self._failures)

    def note_failure(self, size: Size, windows: int) -> None:
        if size.dimensions:
            self._failures.append((size, windows, time.monotonic()))

    def will_fail(self, size: Size, windows: int) -> bool:
        while self._failures and time.monotonic() - self._failures[0][2] > _REMEMBERED_S:
            self._failures.popleft()
        return any(
            windows <= tried and failed.kind == size.kind and all(map(int.__ge__, size.dimensions, failed.dimensions))
            for failed, tried, _ in self._failures
        )

    def forget(self) -> None:
        self._failures.clear()
