"""Follows each holder through the censuses, and tells what kind of growth it shows."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise.diagnose.findings import Forecast
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.diagnose.recording.trend import Trend
from oomwise.evidence.records import Holder, HolderSearch, PlannedSteps, TrialStart

_MOST_OF_IT = 0.7
_OUTPUTS_PER_PASS = 4
_GRAPH_SHARE = 0.3


class GrowthKind(enum.Enum):
    TRIALS = enum.auto()
    CYCLE = enum.auto()
    EVALUATION = enum.auto()
    GRAPH = enum.auto()
    PLAIN = enum.auto()


class Rise(NamedTuple):
    """Between two censuses, the holder passed its old high by `bytes`."""

    before: HolderSearch
    after: HolderSearch
    bytes: int


class HolderSample(NamedTuple):
    before: HolderSearch
    census: HolderSearch
    holder: Holder


@dataclass
class Growth:
    subject: ProcessView
    device: str
    sightings: list[HolderSample]
    rises: list[Rise]
    holder: Holder

    @property
    def measured_bytes(self) -> int:
        return sum(rise.bytes for rise in self.rises)

    @property
    def unit(self) -> str:
        """A job that only runs inference has no steps."""
        return "step" if self.subject.steps else "pass"

    def tick(self, census: HolderSearch) -> int:
        return census.step if self.subject.steps else census.passes

    @property
    def began(self) -> int:
        return self.tick(self.rises[0].before)

    @property
    def last_seen(self) -> int:
        return self.tick(self.rises[-1].after)

    @property
    def bytes_per_tick(self) -> float:
        """The first rise may include what the holder began with, so it counts only if it is the only one."""
        rises = self.rises[1:] or self.rises
        return sum(rise.bytes for rise in rises) / max(1, self.last_seen - self.tick(rises[0].before))

    def trend(self, reserved: bool) -> Trend:
        return Trend(self.subject.steps or self.subject.passes, self.device, reserved, self.began)

    @functools.cached_property
    def own_trend(self) -> Trend:
        """Of the gauge that sees this holder: malloc's count misses Python's small objects."""
        in_malloc = self.trend(reserved=False)
        sees_it = self.device != HOST or in_malloc.rise() >= _MOST_OF_IT * self.measured_bytes
        return in_malloc if sees_it else self.trend(reserved=True)

    @functools.cached_property
    def total_bytes(self) -> int:
        """What the censuses saw, and what the floor shows that it has gained since the last of them."""
        trend = self.own_trend
        at_same_rate = self.bytes_per_tick * max(0, trend.end - self.last_seen)
        first_step_after = self.last_seen + (self.rises[-1].after.trigger != "step")
        return self.measured_bytes + round(min(at_same_rate, trend.rise(first_step_after)))

    @property
    def was_released(self) -> bool:
        """It shrank, and has never since gone far past what it held before."""
        high = 0
        for sighting in self.sightings:
            size = sighting.holder.bytes.get(self.device, 0)
            if (
                sighting.census.trigger == "step"
                and size < 0.75 * high
                and self.holder.bytes.get(self.device, 0) < 2 * high
            ):
                return True
            high = max(high, size)
        return False

    @functools.cached_property
    def levelled_at(self) -> int | None:
        return self.own_trend.levelled_at()

    @functools.cached_property
    def kind(self) -> GrowthKind:
        if self._share(self._spans_a_trial_start) >= _MOST_OF_IT and self._is_about_trials():
            return GrowthKind.TRIALS
        if self.holder.cycle:
            return GrowthKind.CYCLE
        if self._grows_with_evaluation():
            return GrowthKind.EVALUATION
        return GrowthKind.GRAPH if self._graph_grows() else GrowthKind.PLAIN

    def _share(self, test: Callable[[Rise], bool]) -> float:
        return sum(rise.bytes for rise in self.rises if test(rise)) / max(1, self.measured_bytes)

    def _spans_a_trial_start(self, rise: Rise) -> bool:
        starts = (trial.step for trial in self.subject.process.all(TrialStart) if trial.number > 1)
        in_between = any(rise.before.step <= step < rise.after.step for step in starts)
        return rise.after.trigger == "trial" or (in_between and rise.before.trigger != "trial")

    def _is_about_trials(self) -> bool:
        """A leak at every step also spans the starts of trials, but it grows within them too."""
        return bool(self.holder.parameter_bytes) or all(map(self._spans_a_trial_start, self.rises))

    @property
    def evaluation_rises(self) -> list[Rise]:
        return [
            rise
            for rise in self.rises
            if rise.before.trigger == "evaluation"
            and rise.before.step == rise.after.step
            and rise.after.passes > rise.before.passes
        ]

    @property
    def bytes_per_pass(self) -> float:
        rises = self.evaluation_rises
        return sum(rise.bytes for rise in rises) / max(1, sum(rise.after.passes - rise.before.passes for rise in rises))

    def _grows_with_evaluation(self) -> bool:
        """An agent fills its buffer between steps too, but with what it observes, and it keeps it for training."""
        if not self.evaluation_rises:
            return False
        output_bytes = max((block.output_bytes or 0 for block in self.subject.passes), default=0)
        outlives_evaluation = any(
            holder.path == self.holder.path and holder.bytes
            for census in self.subject.censuses
            if census.trigger == "step"
            for holder in census.holders
        )
        keeps_outputs = self.bytes_per_pass <= _OUTPUTS_PER_PASS * output_bytes
        return keeps_outputs or bool(self.holder.graph_nodes) or (bool(self.subject.steps) and not outlives_evaluation)

    def _graph_grows(self) -> bool:
        """Tensors that would be as large if they were detached are a plain leak."""
        first, holder = self.sightings[0].holder, self.holder
        if holder.graph_nodes <= first.graph_nodes:
            return False
        return holder.graph_bytes >= _GRAPH_SHARE * sum(holder.bytes.values())

    @property
    def is_accumulating(self) -> bool:
        """A variable that is merely reassigned, such as the batch, also sets new highs when lengths vary."""
        first, holder = self.sightings[0].holder, self.holder
        gains_items = holder.length is not None and holder.length > (first.length or 0)
        return gains_items or bool(holder.site and holder.site.accumulates) or self.kind is GrowthKind.GRAPH

    @property
    def location(self) -> str | None:
        return self.holder.site.location if self.holder.site else self.rises[-1].after.location

    def forecast(self, bytes_per_tick: float) -> Forecast:
        text = f"+{format_size(bytes_per_tick)} a {self.unit}, held by `{self.holder.path}`"
        tick = self.tick_at_limit(bytes_per_tick)
        room = self.subject.room(self.device)
        if tick is None or room is None:
            return Forecast(text, bytes_per_tick)
        plan = self.subject.process.last(PlannedSteps)
        ends_sooner = (
            f", after the planned {plan.last_step:,}" if plan and self.own_trend.end < plan.last_step < tick else ""
        )
        text += f"; reaches the {format_size(room[0])} limit near {self.unit} {_rounded(tick):,}{ends_sooner}"
        return Forecast(text, bytes_per_tick, tick)

    def tick_at_limit(self, bytes_per_tick: float) -> int | None:
        room = self.subject.room(self.device)
        if room is None or bytes_per_tick <= 0:
            return None
        # Ranks on one machine run the same code, and fill the same RAM.
        sharers = len(self.subject.peers)
        rate = bytes_per_tick * (sharers if self.device == HOST else 1)
        return self.own_trend.end + round(max(0, room[1]) / rate)


def _rounded(number: int) -> int:
    return round(number, min(0, 3 - len(str(number))))


def find_growths(subject: ProcessView) -> list[Growth]:
    by_path: dict[str, list[HolderSample]] = {}
    # A failure's census sees the middle of a step, and counts only where there is no later one to be had.
    censuses = [census for census in subject.censuses[:-1] if census.trigger != "failure"]
    censuses += [census for census in subject.censuses[-1:] if census.trigger != "failure" or subject.death]
    for before, census in itertools.pairwise(censuses):
        for holder in census.holders:
            if holder.before is not None:
                by_path.setdefault(holder.path, []).append(HolderSample(before, census, holder))
    growths = []
    for sightings in by_path.values():
        devices = sorted({device for sighting in sightings for device in sighting.holder.bytes})
        candidates = [growth for device in devices for growth in _follow(subject, device, sightings)]
        if candidates:
            growths.append(max(candidates, key=lambda growth: growth.measured_bytes))
    growths.sort(key=lambda growth: (not growth.is_accumulating, -growth.measured_bytes, len(growth.holder.path)))
    # A collection and its items are the same memory, so only the one that gains items counts.
    return [one for index, one in enumerate(growths) if not any(_overlap(one, other) for other in growths[:index])]


def _overlap(one: Growth, other: Growth) -> bool:
    return is_part_of(one.holder.path, other.holder.path) or is_part_of(other.holder.path, one.holder.path)


def is_part_of(inner: str, outer: str) -> bool:
    return len(inner) > len(outer) and inner.startswith(outer) and inner[len(outer)] in ".[ ("


def _follow(subject: ProcessView, device: str, sightings: list[HolderSample]) -> Iterator[Growth]:
    largest = sightings[0].holder
    high = (largest.before or {}).get(device, 0)
    rises = []
    for before, census, holder in sightings:
        size = holder.bytes.get(device, 0)
        if size > high * 1.01 or (size > high and (holder.length or 0) > (largest.length or 0)):
            rises.append(Rise(before, census, size - high))
            high, largest = size, holder
    if rises:
        yield Growth(subject, device, sightings, rises, largest)
