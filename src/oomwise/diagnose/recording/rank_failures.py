"""When one rank fails, the others soon do too. This tells the first from the rest."""

import math
import signal
from typing import NamedTuple

from oomwise._base.wording import describe_ranks
from oomwise.diagnose.recording.attempts import Attempt
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.evidence.recording import LAUNCHER_POLL_S
from oomwise.evidence.records import LaunchEnd, ProcessExit

_CLOCK_SKEW_S = 1.0


class RankFailure(NamedTuple):
    """`is_own` if no other rank's failure could have brought it about."""

    subject: ProcessView
    time: float
    how: str
    is_own: bool = False

    @property
    def order(self) -> float:
        """A kill is noticed only at the launcher's next look, by when the others may have raised their errors."""
        return self.time - LAUNCHER_POLL_S * self.is_own


def find_rank_failures(attempt: Attempt) -> list[RankFailure]:
    """The first comes first. Empty unless a rank of several failed by itself."""
    ranks = [subject for subject in attempt.subjects if subject.rank is not None and subject in subject.peers]
    falls = sorted(filter(None, map(_fall_of, ranks)), key=lambda fall: fall.order)
    return falls if len(ranks) > 1 and falls and math.isfinite(falls[0].time) else []


def _fall_of(subject: ProcessView) -> RankFailure | None:
    death, ended, ending = subject.death, subject.process.last(ProcessExit), subject.launch.last(LaunchEnd)
    casualty = subject.casualty
    if death and death.failure:
        return RankFailure(subject, death.failure.time or subject.process.last_time, "ran out of memory", True)
    if death:
        return RankFailure(subject, casualty.time if casualty else subject.launch.span[1], "killed", True)
    if ended and ended.error and ended.error != "KeyboardInterrupt":
        return RankFailure(subject, ended.time or subject.process.last_time, f"raised {ended.error}")
    if casualty and casualty.exit_code < 0:
        return RankFailure(subject, casualty.time, f"got {_signal_name(-casualty.exit_code)}", True)
    if casualty:
        return RankFailure(subject, (ended and ended.time) or casualty.time, f"exited with code {casualty.exit_code}")
    is_launched_alone = subject.launch.header and subject.launch.header.pid == subject.process.header.pid
    if is_launched_alone and ending and ending.signal not in (None, "SIGTERM", "SIGINT") and not ending.killer:
        return RankFailure(subject, ending.time, f"got {ending.signal}", True)
    if ended is None and (subject.was_restarted or not subject.launch.running):
        return RankFailure(subject, math.inf, "stopped")
    return None


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def first_to_fail(falls: list[RankFailure]) -> list[RankFailure]:
    """More than one, where a single kill took several."""
    first = falls[0]
    return [fall for fall in falls if fall is first or (fall.how == "killed" and fall.time == first.time)]


def describe_rank_failures(falls: list[RankFailure], names_node: bool) -> str:
    first, leaders = falls[0], first_to_fail(falls)
    later = falls[len(leaders) :]
    who = describe_ranks(fall.subject.rank for fall in leaders).capitalize()
    who += f" on {first.subject.node}" * names_node
    if len(leaders) > 1:
        sentence = f"{who} were killed together"
    else:
        sentence = f"{who} failed first: it {'was killed' if first.how == 'killed' else first.how}"
    rival = next(
        (fall for fall in later if fall.subject.process.header.node != first.subject.process.header.node), None
    )
    if rival and rival.order - first.order < _CLOCK_SKEW_S and rival.is_own == first.is_own:
        sentence += ", if the nodes' clocks agree"
    alike = [fall.subject.rank for fall in later if fall.is_own and fall.how == first.how]
    others = [fall.subject.rank for fall in later if not (fall.is_own and fall.how == first.how)]
    sentence += f". So did {describe_ranks(alike)}" if alike and first.how != "killed" else ""
    others += alike if first.how == "killed" else []
    them = "them" if len(leaders) > 1 or alike else "it"
    return f"{sentence}. {describe_ranks(others).capitalize()} died after {them}." if others else f"{sentence}."
