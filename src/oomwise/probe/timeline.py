"""Tracks the job's phase, and assigns each peak to its step or evaluation pass."""

import time
from collections.abc import Callable

from oomwise.evidence.records import Levels, Phase
from oomwise.probe.meter import Meter, update_peaks
from oomwise.probe.series import Series, Step
from oomwise.probe.user_frames import user_location

_UNTHROTTLED_EVENTS = 32
_OCCASIONAL_PHASES = ("load", "save", "evaluation", "trial")
_STEPS_IN_DETAIL = 2


class Throttle:
    """Limits how often an event is recorded: the first few always, then with gaps that widen as the run goes on."""

    def __init__(self) -> None:
        self._began = self._last = time.monotonic()
        self._allowed = 0

    def allows(self) -> bool:
        now = time.monotonic()
        if self._allowed >= _UNTHROTTLED_EVENTS and now - self._last < max(1.0, (now - self._began) / 500):
            return False
        self._allowed += 1
        self._last = now
        return True


class Timeline:
    def __init__(self, write: Callable[[object], None], meter: Meter, on_load: Callable[[Levels], None]) -> None:
        self._write = write
        self._meter = meter
        self._on_load = on_load
        self.steps = Series(write, evaluation=False)
        self.passes = Series(write, evaluation=True)
        self.step = Step()
        self.evaluation_pass: Step | None = None
        self.phase = "other"
        self.peaks: Levels = {}
        self._recent_peaks: Levels | None = None
        self.levels: Levels = {}
        self._throttles = {phase: Throttle() for phase in (*_OCCASIONAL_PHASES, "detail", "following")}
        self._detail_until = _STEPS_IN_DETAIL
        self._phase_is_on_disk = False
        self._rescan_at = 1

    @property
    def is_in_detail(self) -> bool:
        return self.steps.count < self._detail_until

    def read(self, rescan: bool = False) -> Levels:
        """Takes a reading, and assigns the peak since the last one to the phase in progress."""
        self.levels, peaks = self._meter.read(rescan)
        self.add_peaks(peaks)
        return self.levels

    def add_peaks(self, peaks: Levels) -> None:
        update_peaks(self.peaks, peaks)
        if self._recent_peaks is not None:
            update_peaks(self._recent_peaks, peaks)
        if self.evaluation_pass is not None:
            update_peaks(self.evaluation_pass.peaks, peaks)
        elif self.phase == "load":
            self._on_load(peaks)
        elif self.phase not in _OCCASIONAL_PHASES and update_peaks(self.step.peaks, peaks):
            self.step.peak_phase = self.phase

    def take_recent_peaks(self) -> Levels:
        """Returns the peaks since this was last called."""
        recent, self._recent_peaks = self._recent_peaks, {}
        return dict(self.peaks) if recent is None else recent

    def enter(self, phase: str, optimizer: str | None = None) -> None:
        """Ends the current phase, with a reading if it is worth the time, and starts the next."""
        if phase in _OCCASIONAL_PHASES or self.phase in _OCCASIONAL_PHASES:
            self.read()
        elif self.is_in_detail:
            self.read(rescan=True)
        elif self.phase != "other" and self._meter.may_have_changed():
            self.read()
        if self.evaluation_pass is not None:
            self._close_pass()
        if phase == "evaluation":
            self.evaluation_pass = Step(dict(self.levels))
        self.set_phase(phase, optimizer)

    def set_phase(self, phase: str, optimizer: str | None = None) -> None:
        """Changes the phase, and records it where a kill is most likely: in the first steps and the rare phases."""
        if phase == self.phase:
            return
        self.phase = phase
        if phase in _OCCASIONAL_PHASES:
            wanted = self._throttles[phase].allows()
        else:
            wanted = self.is_in_detail and self._throttles["detail"].allows()
        if wanted:
            self._write(Phase(self.steps.count, self.levels, phase, user_location(), optimizer))
        elif self._phase_is_on_disk:
            self._write(Phase(self.steps.count, self.levels))
        self._phase_is_on_disk = wanted

    def follow_in_detail(self) -> None:
        """Records every phase of the next few steps."""
        if self._throttles["following"].allows():
            self._detail_until = self.steps.count + _STEPS_IN_DETAIL

    def _close_pass(self) -> None:
        finished, self.evaluation_pass = self.evaluation_pass, None
        if finished is not None:
            self.passes.add(finished, self.levels, self.steps.count)

    def close_step(self) -> bool:
        """Ends the step, and returns whether it took a reading. A short step with no growth is only counted."""
        count = self.steps.count + 1
        if rescan := count >= self._rescan_at:  # look, ever more seldom, for devices that came into use
            self._rescan_at = 2 * count
        is_read = rescan or bool(self.step.peaks) or self.evaluation_pass is not None or self._meter.may_have_changed()
        if is_read:
            self.read(rescan)
            self._close_pass()
        finished, self.step = self.step, Step()
        self.steps.add(finished, self.levels if is_read else {}, count)
        self.set_phase("other")
        return is_read

    def close(self) -> None:
        self.read(rescan=True)
        self._close_pass()
        self.steps.flush()
        self.passes.flush()
