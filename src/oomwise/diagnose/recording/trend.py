"""How the floor of one gauge moves over a run."""

import itertools
import statistics
from collections.abc import Sequence

from oomwise._base.sizes import KIB
from oomwise.evidence.records import StepBlock

_WINDOWS = 50
_NOTCHES = 50
_SMALLEST_NOTCH_BYTES = 128 * KIB
_SHORTEST_PLATEAU = 8


class Trend:
    def __init__(self, blocks: Sequence[StepBlock], device: str, reserved: bool, since: int = 0) -> None:
        floors = [
            (block.last, floor)
            for block in blocks
            if block.last >= since and device in block.memory and (floor := block.memory[device][reserved]) is not None
        ]
        self.end = floors[-1][0] if floors else since
        # The lowest of each window: batches of varied size come and go, and a leak stays.
        width = max(1, (self.end - since) // _WINDOWS)
        windows = itertools.groupby(floors, key=lambda point: (point[0] - since) // width)
        self._points = [min(window, key=lambda point: point[1]) for _, window in windows]
        self._floors = floors

    @property
    def last_floor(self) -> int | None:
        return self._points[-1][1] if self._points else None

    @property
    def late_slope(self) -> float | None:
        """Bytes a step, without the first quarter of the run, which warms up."""
        late = self._points[max(1, len(self._points) // 4) :]
        floors = dict(late)
        return statistics.linear_regression(list(floors), list(floors.values())).slope if len(floors) > 2 else None

    def rise(self, since: int = 0) -> int:
        """From the floor at step `since` to the highest one after it."""
        floors = [floor for step, floor in self._floors if step >= since]
        return max(floors) - floors[0] if floors else 0

    def lasting_rise(self, since: int = 0) -> int:
        floors = [floor for step, floor in self._points if step >= since]
        return max(floors) - floors[0] if floors else 0

    def _new_highs(self) -> list[int]:
        notch = max(_SMALLEST_NOTCH_BYTES, self.lasting_rise() / _NOTCHES)
        steps, high = [], float("-inf")
        for step, floor in self._points:
            if floor >= high + notch:
                steps.append(step)
                high = floor
        return steps

    def levelled_at(self) -> int | None:
        """The step since which the floor has stayed down for much longer than it ever paused on its way up."""
        highs = self._new_highs()
        if len(highs) < 2:
            return None
        pauses = sorted(later - earlier for earlier, later in itertools.pairwise(highs))
        usual_pause = pauses[len(pauses) * 9 // 10]
        return highs[-1] if self.end - highs[-1] > max(3 * usual_pause, _SHORTEST_PLATEAU) else None
