"""One death leaves many errors, from many ranks and from the launcher. This finds the one that began it."""

import bisect
import dataclasses
from dataclasses import dataclass

from oomwise._base.oom_messages import MessageKind
from oomwise.evidence.logs.parsed_log import BlamedRank, LoggedError, ParsedLog, Progress

_FARTHEST_LINES = 2000
_LONGEST_PAUSE_S = 1800
_STEPS_THAT_SHOW_LIFE = 3
_WEAK_KINDS = (MessageKind.SUSPECT, MessageKind.SIGKILL)


@dataclass
class Episode:
    """Errors with no training between them. `root` is the first of the most telling."""

    events: list[LoggedError]
    root: LoggedError
    blame: BlamedRank | None
    goes_on: bool

    @property
    def was_survived(self) -> bool:
        return self.goes_on and all(event.is_handled for event in self.events)

    @property
    def echoes(self) -> list[LoggedError]:
        """The root, and the same kind of error from other ranks or tries."""
        return [event for event in self.events if event.sign == self.root.sign]


def progress_between(log: ParsedLog, first_line: int, last_line: int | None) -> list[Progress]:
    start = bisect.bisect_right(log.progress, first_line, key=lambda mark: mark.line)
    end = None if last_line is None else bisect.bisect_right(log.progress, last_line, key=lambda mark: mark.line)
    return log.progress[start:end]


def _shows_life(marks: list[Progress]) -> bool:
    return len({(mark.step, mark.epoch) for mark in marks}) >= _STEPS_THAT_SHOW_LIFE


def _are_apart(log: ParsedLog, one: LoggedError, other: LoggedError) -> bool:
    marks = progress_between(log, one.line, other.line)
    pause_s = other.time_s - one.time_s if one.time_s and other.time_s else 0
    # A killer's report can be stamped in another time zone, or be pasted from another file.
    is_later = pause_s > _LONGEST_PAUSE_S and other.sign.kind is one.sign.kind
    return (
        is_later
        or (other.quiet_lines > _FARTHEST_LINES and other.line > one.line)
        or _shows_life(marks)
        or (one.is_handled and bool(marks))
    )


def _is_excused(event: LoggedError, excuses: list[LoggedError]) -> bool:
    """Whether the log gives a weak sign another reason."""
    for excuse in excuses if event.sign.kind in _WEAK_KINDS else ():
        if abs(excuse.line - event.line) > _FARTHEST_LINES:
            continue
        if (event.sign.kind, excuse.sign.kind) == (MessageKind.SUSPECT, MessageKind.FAULT):
            return True
        if (event.sign.kind, excuse.sign.kind) == (MessageKind.SIGKILL, MessageKind.STOPPED):
            # Cancelling and tearing down also follow a kill, and torchrun names the first failure after both.
            is_first_failure = excuse.sign.name == "teardown" and event.rank is not None
            if excuse.sign.name in ("time-limit", "liveness") or (excuse.line < event.line and not is_first_failure):
                return True
    return False


def _episode(log: ParsedLog, events: list[LoggedError]) -> Episode:
    blame = next((blame for blame in log.blames if blame.line >= events[0].line), None)

    def order(event: LoggedError) -> tuple[bool, ...]:
        kind, is_unblamed = event.sign.kind, blame is not None and event.rank != blame.rank
        return event.is_handled, kind in _WEAK_KINDS, kind is not MessageKind.ALLOCATOR, is_unblamed

    root = min(events, key=order)
    # Of one failure's several messages, take the fullest: a wrapper may quote it cut short or without its frames.
    twins = [event for event in events if order(event) == order(root) and event.sign.where == root.sign.where]
    if root.sign.kind is MessageKind.ALLOCATOR:
        twins = [twin for twin in twins if (twin.rank, twin.figures.requested) == (root.rank, root.figures.requested)]
    fullest = max(twins, key=lambda twin: sum(size is not None for size in twin.figures.to_dict().values()))
    frames = max((twin.frames for twin in twins if root.frames[-1:] in ([], twin.frames[-1:])), key=len)
    root = dataclasses.replace(root, figures=fullest.figures, details=fullest.details, frames=frames)
    return Episode(events, root, blame, _shows_life(progress_between(log, events[-1].line, None)))


def find_episodes(log: ParsedLog) -> list[Episode]:
    # An assert prints a line for each thread, and one in a hundred lines serves as well as all.
    reasons = (event for event in reversed(log.events) if event.sign.kind in (MessageKind.STOPPED, MessageKind.FAULT))
    excuses = list({(event.sign, event.line // 100): event for event in reasons}.values())
    groups: list[list[LoggedError]] = []
    for event in log.events:
        if event.sign.where and not _is_excused(event, excuses):
            if not groups or _are_apart(log, groups[-1][-1], event):
                groups.append([])
            groups[-1].append(event)
    return [_episode(log, group) for group in groups]
