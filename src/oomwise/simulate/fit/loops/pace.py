"""Follows a loop's counters from one iteration to the next, and moves them on to the next iteration that differs."""

from collections.abc import Callable

from oomwise.simulate.fit.loops import counters
from oomwise.simulate.fit.loops.counters import Event, Schedule
from oomwise.simulate.fit.loops.variables import Numbers, Path


class Pace(Schedule):
    """It outlives one run of its loop, so that a later epoch need not be measured again."""

    def __init__(self) -> None:
        super().__init__()
        self.slopes: dict[Path, int] = {}
        self.stride = self.items_per_iteration = 0
        self.is_confirmed = self.was_growing = self.has_visited_last = False
        self._last: dict[Path, int] | None = None
        self._rises: dict[Path, int] | None = None
        self._thresholds_met: set[object] = set()

    @property
    def is_measured(self) -> bool:
        return self._rises is not None

    def restart(self) -> None:
        self.iteration, self.events, self._last = 0, {}, None

    def forget_last(self) -> None:
        self._last = None

    def measure(self, numbers: Numbers) -> None:
        """A counter has risen by the same amount twice running. It may be reset once, as at an epoch's end."""
        if self._last is not None:
            rises = {path: int(one) - self._last[path] for path, one in numbers.values.items() if path in self._last}
            earlier = rises if self._rises is None else self._rises
            was_reset = {
                path for path, one in self.slopes.items() if earlier.get(path) == one and rises.get(path, 0) <= 0
            }
            kept = {path: one for path, one in self.slopes.items() if rises.get(path) == one or path in was_reset}
            steady = {path: rise for path, rise in rises.items() if rise and earlier.get(path) == rise}
            self.slopes = (kept if self.is_confirmed else {}) | steady
            self.is_confirmed, self._rises = self._rises is not None, rises
        self._last = {path: int(one) for path, one in numbers.values.items()}

    def advance(self, numbers: Numbers, iterations: int) -> None:
        """Raises each counter by so many iterations, and has it followed."""
        self.iteration += iterations
        counters.periods_seen -= {one.guarded for one in self.events.values() if one.iteration == self.iteration}
        for path, value in numbers.values.items():
            slope, slopes = self.slopes.get(path, 0), counters.slopes_of(value)
            if path in numbers.lists and self._rises and self._rises.get(path) != slope:
                slope = 0  # it has been filled
            if slope or self in slopes:
                raised = numbers.set(
                    path, counters.counter(int(value) + slope * iterations, slopes | {self: slope}), slope
                )
                if self._last is not None:
                    self._last[path] = raised
                if slope > 0 and (room := numbers.room_in(path)):
                    self.events[path] = Event(self.iteration + room // slope, is_periodic=False)

    def _distances(self, is_periodic: bool, seen: set[object]) -> list[int]:
        events = (one for place, one in self.events.items() if one.is_periodic == is_periodic and place not in seen)
        return [event.iteration - self.iteration for event in events if event.iteration >= self.iteration]

    def to_limit(self, choose: Callable[..., int | None] = min) -> int | None:
        """Returns how many iterations lie before the nearest threshold, or the one that `choose` picks."""
        return choose(self._distances(False, set()), default=None)

    def is_new_threshold(self, distance: int) -> bool:
        """Whether one lies so far ahead that has not been asked about before."""
        places = {place for place, one in self.events.items() if one[:2] == (self.iteration + distance, False)}
        is_new = not places <= self._thresholds_met
        self._thresholds_met |= places
        return is_new

    def to_next_event(self, iterations_left: int | None, seen: set[object]) -> int | None:
        """Returns how many iterations lie before the nearest event, apart from the periodic ones in `seen`."""
        nearest = min(self._distances(False, set()) + self._distances(True, seen), default=None)
        return None if nearest is None or (iterations_left is not None and nearest >= iterations_left) else nearest
