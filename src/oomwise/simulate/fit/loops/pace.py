"""Follows a loop's counters from one iteration to the next, and moves them on to the next iteration that differs."""

from collections.abc import Callable

from oomwise.simulate.fit.loops import counters
from oomwise.simulate.fit.loops.counters import Schedule
from oomwise.simulate.fit.loops.variables import Numbers, Path


class Pace(Schedule):
    """It outlives one run of its loop, so that a later epoch need not be measured again."""

    def __init__(self) -> None:
        super().__init__()
        self.slopes: dict[Path, int] | None = None
        self.stride = 0
        self.is_confirmed = self.was_growing = self.has_visited_last = False
        self._last: dict[Path, int] | None = None

    def restart(self) -> None:
        self.iteration, self.events, self._last = 0, {}, None

    def forget_last(self) -> None:
        self._last = None

    def measure(self, numbers: Numbers) -> None:
        """A counter is a number that rises by the same amount in each iteration."""
        if self._last is not None:
            rises = {path: int(one) - self._last[path] for path, one in numbers.values.items() if path in self._last}
            self.is_confirmed = self.slopes is not None
            known = rises if self.slopes is None else self.slopes
            self.slopes = {path: rise for path, rise in known.items() if rise and rises.get(path) == rise}
        self._last = {path: int(one) for path, one in numbers.values.items()}

    def advance(self, numbers: Numbers, iterations: int) -> None:
        """Raises each counter by so many iterations, and has it followed."""
        self.iteration += iterations
        counters.periods_seen -= {one.guarded for one in self.events.values() if one.iteration == self.iteration}
        for path, value in numbers.values.items():
            slope, slopes = (self.slopes or {}).get(path, 0), counters.slopes_of(value)
            if slope or self in slopes:
                numbers.set(path, raised := counters.counter(int(value) + slope * iterations, slopes | {self: slope}))
                if self._last is not None:
                    self._last[path] = int(raised)

    def _distances(self, most: int | None, is_periodic: bool, seen: set[object]) -> list[int]:
        events = (one for place, one in self.events.items() if one.is_periodic == is_periodic and place not in seen)
        distances = (event.iteration - self.iteration for event in events)
        return [one for one in distances if one >= 0 and (most is None or one < most)]

    def to_limit(self, choose: Callable[..., int | None] = min) -> int | None:
        """Returns how many iterations lie before the nearest threshold, or the one that `choose` picks."""
        return choose(self._distances(None, False, set()), default=None)

    def to_next_event(self, iterations_left: int | None) -> int | None:
        """Returns how many iterations to skip. The rarest of the periodic events mostly brings the others with it."""
        limit = min(self._distances(iterations_left, False, set()), default=None)
        most = iterations_left if limit is None else limit + 1
        return max(self._distances(most, True, counters.periods_seen), default=limit)

    def to_nearest_event(self, iterations_left: int | None) -> int | None:
        """While gradients accumulate, the nearest may be the optimizer's step, which must come each time."""
        return min(
            (one for kind in (False, True) for one in self._distances(iterations_left, kind, set())), default=None
        )
