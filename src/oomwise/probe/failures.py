"""Records failed allocations, and the rescues that follow some of them."""

import contextlib
import io
import time
import traceback
from collections.abc import Callable

from oomwise._base.devices import HOST
from oomwise._base.errors import OomwiseError
from oomwise._base.oom_messages import oom_behind
from oomwise.evidence.oom_figures import OomFigures
from oomwise.evidence.records import FailedCell, Failure, HolderSearch, Rescue
from oomwise.probe.accelerators import SnapshotSaver
from oomwise.probe.holders.finder import HolderFinder
from oomwise.probe.holders.roots import running_frames
from oomwise.probe.host_memory import tightest_rlimit_bytes
from oomwise.probe.steps import StepCounter
from oomwise.probe.timeline import Throttle, Timeline
from oomwise.probe.user_frames import user_location

_MODEL_PHASES = ("forward", "backward", "evaluation")


def _figures_in(error: BaseException) -> OomFigures:
    """Returns the figures in the error's message. They are those at the failure, and memory has changed since."""
    from oomwise.evidence.logs import read_log  # slow to import, and most jobs never need it
    from oomwise.evidence.sources import as_source

    with contextlib.suppress(OomwiseError):
        text = "".join(traceback.format_exception_only(error)).encode(errors="replace")
        for event in read_log(as_source(io.BytesIO(text), "the error")).events:
            if event.figures.requested:
                return event.figures
    return OomFigures()


class FailureRecorder:
    def __init__(
        self,
        write: Callable[[object], None],
        steps: StepCounter,
        timeline: Timeline,
        finder: HolderFinder,
        snapshots: SnapshotSaver,
        note_rank: Callable[[], None],
    ) -> None:
        self._write, self._note_rank = write, note_rank
        self._steps, self._timeline, self._finder, self._snapshots = steps, timeline, finder, snapshots
        self._failure_throttle, self._rescue_throttle = Throttle(), Throttle()
        self._last_failure: tuple[object, ...] = ()
        # While a guard retries, OOMs say nothing new about the job.
        self.is_rescuing = False
        self._rescues = 0
        self._unwritten_rescue: Rescue | None = None

    def refused(self, device: str, requested: int | None, allowed: int, free: int | None) -> None:
        self._record(Failure(self._steps.count, device, requested=requested, allowed=allowed, free=free), None)

    def raised(self, error: BaseException, is_fatal: bool) -> bool:
        """Records the error if it is a failed allocation, and returns whether it is."""
        oom = oom_behind(error)
        if oom is not None:
            allowed = tightest_rlimit_bytes() if oom.device == HOST else None
            failure = Failure(
                self._steps.count, self._device_of(oom.device), requested=oom.requested_bytes, allowed=allowed
            )
            if is_fatal and oom.device != HOST:
                figures = _figures_in(error)
                failure.free, failure.allocated, failure.reserved = figures.free, figures.allocated, figures.reserved
            self._record(failure, error, is_fatal)
        return oom is not None

    def _device_of(self, name: str | None) -> str:
        """Returns the fullest device that matches `name`, since an error may name only its kind, or nothing."""
        levels = self._timeline.read()
        candidates = (device for device in levels if (device.startswith(f"{name}:") if name else device != HOST))
        return max(candidates, key=lambda device: levels[device].reserved or 0, default=name or "cuda")

    def _record(self, failure: Failure, error: BaseException | None, is_fatal: bool = False) -> None:
        # One failure reaches us from the allocator, from each hook that it passes, and at exit.
        identity = (self._steps.count, self._timeline.passes.count, failure.device)
        is_repeat = error is not None and identity == self._last_failure
        if is_repeat or self.is_rescuing or not (self._failure_throttle.allows() or is_fatal):
            return
        self._last_failure = identity
        self._note_rank()
        failure.time = round(time.time(), 3)  # now, since the first rank to fail may be the last to write
        search = HolderSearch(failure.step, self._timeline.passes.count, "failure", self._timeline.read(rescan=True))
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
        failure.phase = self._timeline.phase
        failure.location = search.location = user_location(reversed([*running_frames(), *frames]))
        if failure.allocated is None:
            failure.allocated, failure.reserved = search.memory.get(failure.device, (None, None))
        failure.snapshot = self._snapshots.save(failure.device.partition(":")[0])
        self._timeline.steps.flush()
        self._write(failure)
        self._finder.record_holders(search, (), frames, is_mid_step=failure.phase in _MODEL_PHASES)

    def cell_ended(self) -> None:
        """Notes that the last failure ended a notebook's cell. The same error in the next cell is a new failure."""
        self._write(FailedCell(self._steps.count))
        self._last_failure = ()

    def rescued(self, rescue: Rescue) -> None:
        self._rescues += 1
        rescue.step, rescue.number, self._unwritten_rescue = self._steps.count, self._rescues, rescue
        if self._rescue_throttle.allows():
            self._write(rescue)
            self._unwritten_rescue = None

    def flush(self) -> None:
        if self._unwritten_rescue is not None:  # the last rescue's number gives the total
            self._write(self._unwritten_rescue)
