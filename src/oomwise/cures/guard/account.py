"""Tells the user, and the recording, what a rescue did."""

from oomwise._base.errors import say
from oomwise.cures.guard import layouts
from oomwise.cures.guard.ladder import Ladder
from oomwise.cures.guard.passes import Passes
from oomwise.evidence.records import Rescue
from oomwise.probe import events
from oomwise.probe.tracker import Tracker


class Account:
    def __init__(self) -> None:
        self.batches = 0
        self._foreseen = 0

    def _subject(self, passes: Passes) -> str:
        if not passes.work.trains:
            return "an evaluation batch"
        return f"batch {self.batches:,}" if passes.work.step is None else f"step {passes.work.step:,}"

    def rescued(self, passes: Passes, ladder: Ladder) -> None:
        error = passes.first_error
        events.notify(
            Tracker.rescued, Rescue(0, 0, ladder.parts, ladder.windows, passes.failures, not passes.work.trains)
        )
        self._foreseen += error is None
        if error is None and self._foreseen.bit_count() != 1:  # where every batch is too large, one line would do
            return
        trouble = "ran out of memory" if error else f"is known to be too large ({self._foreseen:,} such so far)"
        say(f"{self._subject(passes)} {trouble}, with {layouts.describe(ladder.batch)}; {_describe_cure(ladder)}")

    def give_up(self, passes: Passes, ladder: Ladder, reason: str, has_mixed_gradients: bool) -> BaseException | None:
        """Returns the step's first OOM, with a note."""
        tried = ["releasing caches"] * (passes.failures > 1) + ["splitting it"] * (ladder.split is not None)
        tried += [f"recomputing activations in up to {ladder.windows_tried} windows"] * bool(ladder.windows_tried)
        sentences = [f"could not rescue {self._subject(passes)}: {reason}."]
        if tried:
            sentences.append(f"Tried: {', '.join(tried)}.")
        if ladder.why_not_split:
            sentences.append(f"Not split, because {ladder.why_not_split}.")
        if has_mixed_gradients:
            sentences.append("The gradients now hold a part of this batch: zero them before going on.")
        error, note = passes.first_error, " ".join(sentences)
        if error is None or not hasattr(error, "add_note"):  # before Python 3.11, notes are not printed
            say(note)
        if error is not None:
            where = f"oomwise: memory first ran out here:\n{passes.first_traceback.rstrip()}"
            vars(error).setdefault("__notes__", []).extend([where, f"oomwise: {note}"])
        return error


def _describe_cure(ladder: Ladder) -> str:
    recomputed = f"recomputed activations in {ladder.windows} windows"
    if ladder.split is not None:
        split = f"split its {ladder.split.layout.rows:,} rows into {ladder.parts:,} parts"
        if ladder.guessed:
            split += ", taking a figure of the step's for their mean without proof"
        return f"{split} and {recomputed}" if ladder.windows else split
    if ladder.windows:
        return f"{recomputed}, and did not split it because {ladder.why_not_split}"
    return "released caches and ran it again"
