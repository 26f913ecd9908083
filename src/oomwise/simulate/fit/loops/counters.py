"""Learns from a loop's counters when something else will happen: every so many steps, from a step on, or at the end.

Each counter is replaced by an `int` that knows by how much it rises. What the job then asks of it, wherever that is,
tells in which iteration the answer will be another.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Event(NamedTuple):
    """A threshold may guard a periodic event, as in `step % 100 == 0 and step > warmup`, which is then due again."""

    iteration: int
    is_periodic: bool
    guarded: object = None


class Schedule:
    """What is to come in one loop, by the place in the code that asks for it."""

    def __init__(self) -> None:
        self.iteration = 0
        self.events: dict[object, Event] = {}


Slopes = dict[Schedule, int]
periods_seen: set[object] = set()
_just_seen: list[object] = []


def _place() -> tuple[object, int]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _note(slopes: Slopes, place: object, rises: int | None, is_periodic: bool) -> None:
    """`rises` counts the counter's smallest rises until the event. An outer loop stops short, for the inner."""
    finest, guarded = min(map(abs, slopes.values())), _just_seen.pop() if _just_seen else None
    for schedule, slope in slopes.items():
        if rises is None:
            schedule.events.pop(place, None)
        else:
            schedule.events[place] = Event(
                schedule.iteration + max(1, rises * finest // abs(slope)), is_periodic, None if is_periodic else guarded
            )


class _PlainWhenSaved(int):
    __hash__ = int.__hash__

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return int, (int(self),)


class Counter(_PlainWhenSaved):
    slopes: Slopes

    def __add__(self, other: Any) -> Any:
        return _sum(self, other, 1) if isinstance(other, int) else int(self) + other

    def __sub__(self, other: Any) -> Any:
        return _sum(self, other, -1) if isinstance(other, int) else int(self) - other

    def __rsub__(self, other: Any) -> Any:
        return _sum(other, self, -1) if isinstance(other, int) else other - int(self)

    def __mul__(self, other: Any) -> Any:
        if type(other) is not int:
            return int.__mul__(self, other)
        return counter(int(self) * other, {one: slope * other for one, slope in self.slopes.items()})

    def __floordiv__(self, other: Any) -> Any:
        if type(other) is not int:
            return int.__floordiv__(self, other)
        slopes = {one: slope // other for one, slope in self.slopes.items() if other and not slope % other}
        return counter(int(self) // other, slopes)

    def __mod__(self, other: Any) -> Any:
        if type(other) not in (int, float) or other < 1 or other % 1:
            return int.__mod__(self, other)
        remainder = _Remainder(int(self) % int(other))
        remainder.slopes, remainder.period = self.slopes, int(other)
        return remainder

    __radd__, __rmul__ = __add__, __mul__


class _Remainder(_PlainWhenSaved):
    slopes: Slopes
    period: int

    def _is(self, wanted: int) -> bool:
        place, slope = (_place(), self.period, wanted), min(self.slopes.values(), key=abs)
        common, gap = math.gcd(slope, self.period), wanted - int(self)
        cycle = self.period // common
        rises = (gap // common * pow(slope // common, -1, cycle)) % cycle or cycle
        _note(self.slopes, place, None if gap % common or cycle == 1 else rises, is_periodic=True)
        if int(self) == wanted:
            periods_seen.add(place)
            _just_seen.append(place)
        return int(self) == wanted

    def __eq__(self, other: object) -> bool:
        return self._is(int(other)) if isinstance(other, int) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return not self._is(0)

    __hash__ = int.__hash__


def counter(value: int, slopes: Slopes) -> int:
    if not (slopes := {one: slope for one, slope in slopes.items() if slope}):
        return int(value)
    followed = Counter(value)
    followed.slopes = slopes
    return followed


def slopes_of(value: object) -> Slopes:
    return value.slopes if isinstance(value, Counter) else {}


def _sum(first: int, second: int, sign: int) -> int:
    ours, theirs = slopes_of(first), slopes_of(second)
    slopes = {one: ours.get(one, 0) + sign * theirs.get(one, 0) for one in ours | theirs}
    return counter(int(first) + sign * int(second), slopes)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Counter, Any], Any]:
    def method(self: Counter, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        value, limit = (_sum(self, other, -1), 0) if isinstance(other, int) else (self, other)
        answer = compare(int(value), limit)
        if (slopes := slopes_of(value)) and math.isfinite(limit):
            slope = min(slopes.values(), key=abs)
            near = int((limit - int(value)) // slope)
            changes = (n for n in (near, near + 1) if n > 0 and compare(int(value) + n * slope, limit) != answer)
            _note(slopes, _place(), next(changes, None), is_periodic=False)
        return answer

    return method


for _name in _COMPARISONS:
    setattr(Counter, f"__{_name}__", _comparison(getattr(operator, _name)))
