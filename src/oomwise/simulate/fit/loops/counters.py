"""Learns from a loop's counters when something else will happen: every so many steps, from a step on, or at the end.

Each counter is replaced by an `int` that knows by how much it rises. What the job then asks of it, wherever that is,
tells in which iteration the answer will be another.
"""

import math
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from oomwise._base.import_hooks import when_imported
from oomwise.probe.attributes import attributes, frame_variables

_MOST_KEYS = 32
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

    def __truediv__(self, other: Any) -> Any:
        if type(other) not in (int, float) or other <= 0:
            return int.__truediv__(self, other)
        share = _Share(int(self) / other)
        share.counter, share.divisor = self, other
        return share

    def __hash__(self) -> int:
        """`epoch in {30, 60}` compares nothing until then, so the sets at hand tell when."""
        frame = sys._getframe(1)
        names = (frame_variables(frame) | frame.f_globals).items()
        named = [one for name, one in names if name in (*frame.f_code.co_names, *frame.f_code.co_varnames)]
        members = [one for owner in named for name, one in attributes(owner).items() if name in frame.f_code.co_names]
        for group in (*frame.f_code.co_consts, *named, *members):
            for key in group if type(group) in (set, frozenset, dict) and len(group) <= _MOST_KEYS else ():
                if type(key) is int and key > int(self):
                    _note_change(operator.eq, self, key, (_place(), key))
        return int.__hash__(self)

    __radd__, __rmul__ = __add__, __mul__


class _Share(float):
    """A counter divided by a number, such as the part of the run that is done."""

    counter: Counter
    divisor: float
    __hash__ = float.__hash__

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return float, (float(self),)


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


def _note_change(compare: Callable[[Any, Any], Any], followed: Counter, other: float, place: object) -> None:
    value, limit = (_sum(followed, other, -1), 0) if isinstance(other, int) else (followed, other)
    if (slopes := slopes_of(value)) and math.isfinite(limit):
        slope, answer = min(slopes.values(), key=abs), compare(int(value), limit)
        near = int((limit - int(value)) // slope)
        changes = (n for n in (near, near + 1) if n > 0 and compare(int(value) + n * slope, limit) != answer)
        _note(slopes, place, next(changes, None), is_periodic=False)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Counter | _Share, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        plain = int(other) if isinstance(other, int) else float.__float__(other)
        if isinstance(self, Counter):
            _note_change(compare, self, other if isinstance(other, int) else plain, _place())
            return compare(int(self), plain)
        _note_change(compare, self.counter, plain * self.divisor, _place())
        return compare(float(self), plain)

    return method


for _name in _COMPARISONS:
    for _kind in (Counter, _Share):
        setattr(_kind, f"__{_name}__", _comparison(getattr(operator, _name)))


def _save_as_plain_numbers(module: ModuleType) -> None:
    """PyYAML goes by the exact type."""
    for representer in (module.SafeRepresenter, module.Representer):
        for kind, plain in ((Counter, int), (_Remainder, int), (_Share, float)):
            representer.add_representer(kind, lambda dumper, value, plain=plain: dumper.represent_data(plain(value)))


when_imported("yaml.representer", _save_as_plain_numbers)
