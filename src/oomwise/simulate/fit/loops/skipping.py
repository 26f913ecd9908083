"""Decides, as each iteration of each of the job's loops ends, whether to run on or to skip ahead."""

import collections
import math
import sys
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from oomwise.evidence.rehearsal import LoopRun, RehearsalPlan
from oomwise.evidence.skipped_growth import ASSUMED_ITERATIONS
from oomwise.probe.steps import StepCounter
from oomwise.probe.user_frames import format_location
from oomwise.simulate.fit.allocations import AllocationLog
from oomwise.simulate.fit.loaders import LoaderPass
from oomwise.simulate.fit.loops import frames
from oomwise.simulate.fit.loops.frames import LoopSite
from oomwise.simulate.fit.loops.iterators import LoopIterator
from oomwise.simulate.fit.loops.pace import Pace
from oomwise.simulate.fit.loops.variables import Numbers, job_frames

USUAL_STEPS = 3
# Shares of the time limit. A script runs whole if it ends within the first, and a loop if it takes under the second.
_WHOLE_SCRIPT_SHARE, _WHOLE_LOOP_SHARE = 1 / 12, 1 / 120
# Growth may level off, as a queue's does, so it is watched for longer.
_GROWTH_SHARE, _LEAST_GROWTH_OF_CARD, _LEAST_GROWING_ITERATIONS = 1 / 4, 0.01, 5
# A short list holds things that differ, such as sizes or splits.
_LONGEST_VARIED_LIST = 32


class _Loop:
    """One run of a loop. It holds no frame, which would keep the job's variables alive."""

    def __init__(self, site: LoopSite, frame_id: int, owner: "LoopSkipper") -> None:
        self.site, self.frame_id = site, frame_id
        self.iterator: Callable[[], LoopIterator | None] = lambda: None
        self.pace, self.accumulation_pace = owner.paces[site]
        self.pace.restart()
        self.accumulation_pace.restart()
        self.marks: list[int] = []
        self.levels: list[int] = []
        self.places: set[object] = set()  # of model calls, in a `while` loop's current iteration
        self.models: set[int] = set()
        self.earlier_models: set[int] | None = None
        self.steps, self.passes, self.steps_at_mark = owner.steps_done, owner.backward_passes, owner.steps_done
        self.items = self.items_per_iteration = self.steps_per_iteration = 0
        self.ended_at_s, self.item_s = time.monotonic(), 0.0
        self.is_skipping = self.trains = False
        self.drawn: dict[LoaderPass, int] = {}
        self.feed: tuple[LoaderPass, int] | None = None  # what a `while` loop draws from, and how much in an iteration

    @property
    def items_left(self) -> int | None:
        return iterator.items_left if (iterator := self.iterator()) else None

    @property
    def growth_bytes(self) -> float:
        """Returns what an iteration has lately added."""
        count = max(1, len(self.levels) // 8)
        return (self.levels[-1] - self.levels[-1 - count]) / count if len(self.levels) > 1 else 0


class LoopSkipper:
    """`end` is called where a loop can neither be left nor show more."""

    def __init__(
        self,
        log: AllocationLog,
        steps: StepCounter,
        passes: list[LoaderPass],
        plan: RehearsalPlan,
        end: Callable[[str], object],
    ) -> None:
        self._log, self._steps, self._passes, self._plan, self._end = log, steps, passes, plan, end
        self.paces: dict[LoopSite, tuple[Pace, Pace]] = collections.defaultdict(lambda: (Pace(), Pace()))
        self._loops: list[_Loop] = []
        self.began_s: float | None = None
        self.backward_passes = self.steps_skipped = self.passes_skipped = 0
        self.is_paused = False

    @property
    def steps_done(self) -> int:
        return self._steps.count + self.steps_skipped

    @property
    def share_of_time(self) -> float:
        return (time.monotonic() - (self.began_s or time.monotonic())) / self._plan.time_limit_s

    def work_started(self, model: object) -> None:
        """Call it as a model is called, or a backward pass or a step begins. It finds the loops that lead here."""
        self.began_s = self.began_s or time.monotonic()
        if self.is_paused:
            return
        stack = job_frames(sys._getframe(1))[::-1]
        found = [(frame, site, slot) for frame in stack for site, slot in frames.loops_in(frame)]
        kept, new_frames = 0, {id(frame) for frame, _, slot in found if slot is None and frames.is_new(frame)}
        for loop, (frame, site, slot) in zip(self._loops, found, strict=False):
            is_same = id(frame) not in new_frames if slot is None else frames.read(slot) is loop.iterator()
            if not (is_same and (loop.site, loop.frame_id) == (site, id(frame))):
                break
            kept += 1
        self._leave(kept)
        for frame, site, slot in found[kept:]:
            self._enter(frame, site, slot)
        place = tuple((frame.f_code, frame.f_lasti) for frame in stack)
        # Nothing marks the end of a `while` loop's iteration, but that it comes to the same place with new inner loops.
        if kept and not (loop := self._loops[kept - 1]).site.is_for and place in loop.places:
            loop.places.clear()
            self._iteration_ended(loop, found[kept - 1][0])
        for loop in self._loops:
            loop.places.add(place)
            loop.models.add(id(model))

    def finish(self, is_early: bool) -> None:
        """Notes the growth of each loop that is still running, and if it `is_early`, how much of it was left."""
        for loop in reversed(self._loops) if is_early else ():
            self._note_run(loop, loop.items_left and loop.items_left // max(1, loop.items_per_iteration))
        self._loops = [] if is_early else self._loops
        self._leave(0)

    def _enter(self, frame: FrameType, site: LoopSite, slot: Any) -> None:
        self._loops.append(loop := _Loop(site, id(frame), self))
        if slot is not None:

            def on_iteration(frame: FrameType) -> None:
                if loop in self._loops:
                    self._leave(self._loops.index(loop) + 1)
                    self._iteration_ended(loop, frame)

            inner = frames.read(slot)
            frames.replace(slot, iterator := LoopIterator(inner, on_iteration))
            loop.iterator, iterator.stride = weakref.ref(iterator), loop.pace.stride
        for pace in (loop.pace, loop.accumulation_pace):
            if pace.is_confirmed:
                pace.advance(Numbers(frame), 0)

    def _leave(self, depth: int) -> None:
        while len(self._loops) > depth:
            if (loop := self._loops.pop()).growth_bytes > 0:
                self._note_run(loop, 0)

    def _note_run(self, loop: _Loop, skipped: int | None) -> None:
        if len(loop.marks) > 2:
            location = format_location(loop.site.code.co_filename, loop.site.line)
            run = LoopRun(location, list(loop.marks), skipped, self.steps_done, loop.steps_per_iteration)
            self._log.rehearsal.loops.append(run)

    def _iteration_ended(self, loop: _Loop, frame: FrameType) -> None:
        now_s, has_trained = time.monotonic(), self.backward_passes > loop.passes or self.steps_done > loop.steps
        is_accumulating = has_trained and self.steps_done == loop.steps
        loop.item_s, loop.items, loop.trains = now_s - loop.ended_at_s, loop.items + 1, loop.trains or has_trained
        pace = loop.accumulation_pace if is_accumulating else loop.pace
        pace.iteration += 1
        repeats = loop.models == loop.earlier_models or (loop.earlier_models is None and pace.is_confirmed)
        if not is_accumulating:
            loop.marks.append(self._log.mark())
            loop.levels.append(self._log.requested_bytes())
            loop.items_per_iteration, loop.items = loop.items, 0
            loop.steps_per_iteration = self.steps_done - loop.steps_at_mark
            loop.accumulation_pace.restart()
            drawn = ((one, one.drawn - loop.drawn.get(one, 0)) for one in self._passes if one.length)
            loop.feed = next(((one, max(count, loop.items_per_iteration)) for one, count in drawn if count), None)
            loop.drawn = {one: one.drawn for one in self._passes}
        if self._is_worth_skipping(loop) or (len(loop.marks) < 2 and pace.iteration == 1 and loop.items_left != 0):
            self._follow(loop, pace, Numbers(frame), repeats)
        else:
            pace.forget_last()
        loop.earlier_models, loop.models = loop.models, set()
        loop.steps, loop.passes, loop.ended_at_s = self.steps_done, self.backward_passes, time.monotonic()
        loop.steps_at_mark = loop.steps_at_mark if is_accumulating else self.steps_done

    def _follow(self, loop: _Loop, pace: Pace, numbers: Numbers, repeats: bool) -> None:
        pace.measure(numbers)
        iterator, is_main = loop.iterator(), pace is loop.pace
        items = loop.items_per_iteration if is_main else 1
        if not self._is_worth_skipping(loop):
            return
        may_skip = repeats and pace.is_confirmed and not (is_main and self._needs_more_iterations(loop))
        if self._plan.is_cautious:
            if may_skip and is_main and iterator and loop.trains:
                self._skip_rest(loop, iterator)
            return
        left = loop.items_left and loop.items_left // items
        # With no limit on any counter, a `while` loop goes by the ends of its data.
        feed = loop.feed if is_main and not iterator and not loop.site.is_endless and pace.to_limit() is None else None
        if feed:
            left = (feed[0].batches_left or 0) // feed[1]
        skipped = self._iterations_to_skip(loop, pace, left) if may_skip else 0
        if feed and skipped:
            feed[0].dropped += skipped * feed[1]
        if skipped is None and iterator:
            self._skip_rest(loop, iterator)
        elif skipped is None and loop.site.is_endless:
            self._end("endless")
        elif skipped:
            self._count_skipped(loop, skipped, is_main)
            if iterator:
                is_whole = is_main and skipped == left
                iterator.skip(
                    loop.items_left if is_whole else skipped * items,
                    iterator.stride * items in (pace.slopes or {}).values(),
                )
        pace.advance(numbers, skipped or 0)
        if iterator and pace.slopes is not None:
            iterator.items_per_iteration[pace], loop.pace.stride = items, iterator.stride

    def _iterations_to_skip(self, loop: _Loop, pace: Pace, left: int | None) -> int | None:
        """Returns None if nothing is known of the loop's end."""
        if pace is not loop.pace:
            return to_event if (to_event := pace.to_nearest_event(left)) is not None else max(0, (left or 0) - 1)
        if (to_event := pace.to_next_event(left)) is not None or not left:
            return 0 if left == 0 else to_event
        # A size may follow from the counter without any comparison, and is then at its largest in the end.
        is_quick = loop.item_s * loop.items_per_iteration < _WHOLE_SCRIPT_SHARE * self._plan.time_limit_s / 2
        visits_last, pace.has_visited_last = is_quick and not pace.has_visited_last, True
        return left - visits_last

    def _skip_rest(self, loop: _Loop, iterator: LoopIterator) -> None:
        if iterator.items_left is None:
            self._note_run(loop, None)
        else:
            self._count_skipped(loop, iterator.items_left // loop.items_per_iteration, True)
        self._log.note_feature("skipped loop")
        iterator.skip(None, False)

    def _count_skipped(self, loop: _Loop, iterations: int, is_main: bool) -> None:
        self._log.note_feature("skipped loop")
        if is_main:
            loop.pace.was_growing |= loop.growth_bytes > 0
            self._note_run(loop, iterations)
            self.steps_skipped += iterations * loop.steps_per_iteration
            self._log.enter(step=self.steps_done + 1)
        else:
            loop.items, self.passes_skipped = loop.items + iterations, self.passes_skipped + iterations

    def _runs_left(self, loop: _Loop) -> int:
        """Returns how often the loop will run, this time included, as far as the outer loops tell."""
        return math.prod((one.items_left or 0) + 1 for one in self._loops[: self._loops.index(loop)])

    def _is_growing(self, loop: _Loop) -> bool:
        left = next(one for one in (loop.items_left, loop.pace.to_limit(max), ASSUMED_ITERATIONS) if one is not None)
        total_bytes = loop.growth_bytes * (left + len(loop.levels)) * (self._runs_left(loop) if loop.trains else 1)
        return total_bytes >= _LEAST_GROWTH_OF_CARD * self._plan.card.total_memory

    def _needs_more_iterations(self, loop: _Loop) -> bool:
        if loop.trains and self._steps.count < (self._plan.steps or USUAL_STEPS):
            return True
        if loop.pace.was_growing:
            return len(loop.marks) < USUAL_STEPS
        is_short = len(loop.marks) < _LEAST_GROWING_ITERATIONS and self.share_of_time < 2 * _GROWTH_SHARE
        return self._is_growing(loop) and (is_short or self.share_of_time < _GROWTH_SHARE)

    def _is_worth_skipping(self, loop: _Loop) -> bool:
        iterator, left = loop.iterator(), loop.items_left
        if left == 0 or (iterator and iterator.is_listed and left is not None and left < _LONGEST_VARIED_LIST):
            return False
        if not loop.is_skipping and (len(loop.marks) + loop.items > 1 or loop.pace.is_confirmed):  # the first is slow
            own_share = loop.item_s * (left or 0) / self._plan.time_limit_s
            is_long = self.share_of_time + own_share * self._runs_left(loop) > _WHOLE_SCRIPT_SHARE
            loop.is_skipping = loop.site.is_endless or (is_long and (left is None or own_share > _WHOLE_LOOP_SHARE))
        return loop.is_skipping
