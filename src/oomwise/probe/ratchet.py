"""Tells when the floor has moved far enough to be worth a search for holders."""

from oomwise._base.devices import HOST
from oomwise._base.sizes import MIB
from oomwise.evidence.records import Levels

_RESIDENT_RISE_BYTES = 16 * MIB
_SMALLEST_FALL_BYTES = 16 * MIB
_FALLS_SEARCHED = 3


class Ratchet:
    """Trips at each new high. The gaps widen, so a leak of any size costs a logarithmic number of searches."""

    def __init__(self, first_rise_bytes: int) -> None:
        self._first_rise_bytes = first_rise_bytes
        # For each device and gauge: where it began, the latest gap, and the level that trips it.
        self._marks: dict[tuple[str, int], tuple[int, float, float]] = {}
        self._low: set[str] = set()
        self._falls_left = _FALLS_SEARCHED

    def has_fallen(self, levels: Levels) -> bool:
        """Whether most of the rise has gone again. It says so only a few times, and is worth a search each time."""
        for device, level in levels.items():
            start, gap, trip = self._marks.get((device, 0), (0, 0, 0))
            rise = trip - gap - start
            is_low = level[0] is not None and rise >= _SMALLEST_FALL_BYTES and level[0] < start + rise / 2
            if is_low and self._falls_left and device not in self._low:
                self._low.add(device)
                self._falls_left -= 1
                return True
        return False

    def is_passed(self, levels: Levels) -> bool:
        for device, level in levels.items():
            mark = self._marks.get((device, 0))
            if level[0] is not None and (mark is None or level[0] >= mark[2]):
                return True
        mark = self._marks.get((HOST, 1))  # Python's own objects show in resident memory alone
        resident = levels[HOST][1]
        return resident is not None and (mark is None or resident >= mark[2])

    def advance(self, levels: Levels) -> None:
        for device, level in levels.items():
            for gauge, value in enumerate(level):
                if value is None:
                    continue
                smallest = max(self._first_rise_bytes, _RESIDENT_RISE_BYTES * gauge)
                start, gap, trip = self._marks.get((device, gauge), (value, smallest, 0))
                if value >= trip:
                    self._low.discard(device)
                    gap = max(smallest, min(2 * gap, (value - start) / 2))
                self._marks[device, gauge] = start, gap, max(trip, value + gap)
