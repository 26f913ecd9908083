"""Measures how far the results of two runs are apart."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from oomwise.evidence.fingerprints import StepResult
from oomwise.fix.output import Slot, without_slots
from oomwise.fix.runs import Run


@dataclass
class Difference:
    """`losses` and `weights` are the largest relative differences. `changed_line` is one of each run's lines."""

    steps_compared: int = 0
    losses_compared: int = 0
    lines_compared: int = 0
    losses: float = 0.0
    weights: float = 0.0
    changed_line: tuple[str, str] | None = None
    has_other_step_count: bool = False

    @property
    def in_numbers(self) -> float:
        return math.inf if self.has_other_step_count else max(self.losses, self.weights)

    @property
    def is_zero(self) -> bool:
        return not self.in_numbers and self.changed_line is None


def _relative(ours: Sequence[float], theirs: Sequence[float]) -> float:
    pairs = [pair for pair in zip(ours, theirs, strict=False) if repr(pair[0]) != repr(pair[1])]  # NaN equals NaN
    if not all(math.isfinite(value) for pair in pairs for value in pair):
        return math.inf
    scale = max((abs(value) for value in (*ours, *theirs) if math.isfinite(value)), default=0.0)
    return max((abs(one - other) for one, other in pairs), default=0.0) / (scale or 1.0)


def _add_steps(difference: Difference, ours: list[StepResult], theirs: list[StepResult]) -> int:
    """Compares one rank's steps, and returns how many both runs finished."""
    finished = 0
    for one, other in zip(ours, theirs, strict=False):
        is_finished = one.checksum is not None and other.checksum is not None
        # A batch that is split has a loss for each part, and then the weights alone tell.
        if len(one.losses) == len(other.losses) or not is_finished:
            pairs = list(zip(one.losses, other.losses, strict=False))
            difference.losses = max([difference.losses, *(_relative([a], [b]) for a, b in pairs)])
            difference.losses_compared += len(pairs)
        if is_finished and one.checksum != other.checksum:
            # The sample may miss the weights that differ.
            difference.weights = max(difference.weights, _relative(one.sample, other.sample), sys.float_info.min)
        finished += is_finished
    return finished


def _first_not_in(lines: Iterable[str], others: Iterable[str]) -> str | None:
    return next(iter(Counter(lines) - Counter(others)), None)


def difference_between(reference: Run, run: Run, varying: set[Slot] | None = None) -> Difference:
    """Compares as far as both got. Lines are compared in any order, since ranks and workers print at once."""
    difference = Difference()
    ranks = reference.steps.keys() | run.steps.keys()
    steps = [(reference.steps.get(rank, []), run.steps.get(rank, [])) for rank in ranks]
    difference.steps_compared = min((_add_steps(difference, *pair) for pair in steps), default=0)
    are_whole = reference.has_ended_well and run.has_ended_well
    difference.has_other_step_count = are_whole and any(len(ours) != len(theirs) for ours, theirs in steps)
    ours, theirs = (
        [without_slots(line, varying) if varying else line for line in one.output] for one in (reference, run)
    )
    difference.lines_compared = min(len(ours), len(theirs))
    lost, added = _first_not_in(ours, theirs), _first_not_in(theirs, ours)
    # A run that died may lack lines, and has none of its own.
    if (lost and added) or (lost and run.has_ended_well) or (added and reference.has_ended_well):
        difference.changed_line = lost or "", added or ""
    return difference
