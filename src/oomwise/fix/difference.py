"""Measures how far the results of two runs are apart."""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oomwise.evidence.fingerprints import StepResult
from oomwise.fix.output import Variation, first_difference, is_rounding, kind_of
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
    changed_file: Path | None = None
    files_compared: int = 0
    files_left_out: int = 0
    has_other_step_count: bool = False

    @property
    def in_numbers(self) -> float:
        return math.inf if self.has_other_step_count else max(self.losses, self.weights)

    @property
    def is_in_output(self) -> bool:
        return self.changed_line is not None or self.changed_file is not None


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


def _changed_line(reference: Run, run: Run, again: Run | None, stream: str) -> tuple[str, str] | None:
    ours, theirs = getattr(reference, stream), getattr(run, stream)
    if again is not None:
        ours, theirs = map(Variation(ours, getattr(again, stream)).hide, (ours, theirs))
    if reference.died and stream == "errors":  # a launcher reports the death there
        kinds = set(map(kind_of, theirs))
        ours = [line for line in ours if kind_of(line) in kinds]
    lost, added = first_difference(ours, theirs) or ("", "")
    # A run that died may lack lines, and has none of its own.
    is_changed = (lost and added) or (lost and run.has_ended_well) or (added and reference.has_ended_well)
    return (lost, added) if is_changed else None


def _by_name(run: Run, steady: set[Path]) -> dict[Path, list[str]]:
    """Joins the files whose names differ from run to run only in their numbers, as those with a time in them do."""
    found: dict[Path, list[str]] = {}
    for path, lines in sorted(run.files.items()):
        name = path if path in steady else Path(re.sub(r"[^\W_]*\d[^\W_]*|(?<=tmp)\w{8}", "#", str(path)))
        found[name] = found.get(name, []) + lines
    return found


def _changed_file(difference: Difference, reference: Run, run: Run, again: Run | None, tolerance: float) -> Path | None:
    """Also counts the files that could be compared."""
    steady = reference.files.keys() & again.files.keys() if again else reference.files.keys() | run.files.keys()
    ours, theirs, second = (_by_name(one, steady) for one in (reference, run, again or reference))
    # Where the original makes files with random names, so may the edited job.
    new_names = sorted(theirs.keys() - ours.keys() - second.keys())[len(ours.keys() - second.keys()) :]
    for path in sorted(ours.keys() & second.keys()):
        if path not in theirs:
            return path
        one, other = ours[path], theirs[path]
        if one != second[path]:
            one, other, rerun = map(Variation(one, second[path]).hide, (one, other, second[path]))
            one, other = (one, other) if one == rerun else (sorted(one), sorted(other))  # as ranks write at once
        difference.files_compared += one == ours[path] or any(line.strip("… ") for line in one)
        if one != other and not (tolerance and is_rounding(one, other, tolerance)):
            return path
    return next(iter(new_names), None)


def difference_between(reference: Run, run: Run, again: Run | None = None, tolerance: float = 0.0) -> Difference:
    """Compares as far as both got. `again` is another run of the reference, which shows what varies by itself."""
    difference = Difference()
    ranks = reference.steps.keys() | run.steps.keys()
    steps = [(reference.steps.get(rank, []), run.steps.get(rank, [])) for rank in ranks]
    difference.steps_compared = min((_add_steps(difference, *pair) for pair in steps), default=0)
    are_whole = reference.has_ended_well and run.has_ended_well
    difference.has_other_step_count = are_whole and any(len(ours) != len(theirs) for ours, theirs in steps)
    difference.lines_compared = min(len(one.output) + len(one.errors) for one in (reference, run))
    changes = (_changed_line(reference, run, again, stream) for stream in ("output", "errors"))
    difference.changed_line = next(filter(None, changes), None)
    if are_whole:
        difference.changed_file = _changed_file(difference, reference, run, again, tolerance)
        difference.files_left_out = len(reference.files) - difference.files_compared
    return difference
