"""Where the job stood when it failed."""

import re
from dataclasses import dataclass

from oomwise._base.wording import PHASE_NAMES
from oomwise.diagnose.logs.episodes import Episode, progress_between
from oomwise.evidence.logs.parsed_log import JobSetup, LoggedError, LoggedFrame, LoggedTrial, ParsedLog, Progress

_LONG_RUN_STEPS = 200
_LONG_RUN_EPOCHS = 2
_RESUME_STEPS = 50
_RESUME_LINES = 500
_RESUME_LOSSES = 10
_RESUME_S = 1800

# The first that any frame fits wins, so an evaluation's forward pass is evaluation. A frame reads "file:function".
_PHASES = (
    ("data", r"utils/data/(?:dataloader|_utils/)"),
    ("save", r":_?(?:save\w*|(?:full_|get_)?state_dict)$"),
    ("load", r":_?(?:load_(?:from_|state_dict|checkpoint|optimizer)\w*|from_pretrained|resume\w*)$|serialization\.py"),
    ("load", r"nn/modules/module\.py:(?:_apply|to|cuda)$"),
    (
        "evaluation",
        r":_?(?:run_|do_)?(?:eval(?:uat(?:e|ion))?|val(?:idat(?:e|ion))?|test|predict(?:ion)?)(?:_step|_loop|_epoch|_model)?$",
    ),
    ("backward", r":_?(?:engine_run_)?backward$|torch/autograd/__init__"),
    ("forward", r":(?:forward|_call_impl|compute_loss)$"),
    ("optimizer", r"/optim/|optim\w*\.py:step$|/adamw?\.py:"),
)


@dataclass
class FailureContext:
    """`progress` is the last that the log shows before the failure."""

    event: LoggedError
    setup: JobSetup
    phase: str | None
    location: str | None
    rank: int | None
    progress: Progress | None
    trial: LoggedTrial | None
    has_earlier_trials: bool
    was_just_resumed: bool

    @property
    def step(self) -> int | None:
        """A count within a later epoch is no count of steps."""
        return (self.progress.step or None) if self.progress and (self.progress.epoch or 0) <= 1 else None

    @property
    def ran_long(self) -> bool:
        if self.progress is None or self.was_just_resumed:
            return False
        return (self.progress.step or 0) >= _LONG_RUN_STEPS or (self.progress.epoch or 0) >= _LONG_RUN_EPOCHS

    @property
    def distance(self) -> str:
        """Such as "step 4,000" or "batch 12 of epoch 3"."""
        step, epoch = (self.progress.step, self.progress.epoch) if self.progress else (None, None)
        if epoch is None:
            return f"step {step:,}" if step else ""
        return f"batch {step:,} of epoch {epoch}" if step else f"epoch {epoch}"

    @property
    def moment(self) -> str:
        """Empty, or such as " in the backward pass after step 4,000"."""
        parts = []
        if self.phase:
            parts.append(f"{'in' if PHASE_NAMES[self.phase].startswith('the') else 'during'} {PHASE_NAMES[self.phase]}")
        if self.distance:
            parts.append(f"{'after' if self.progress and self.progress.step else 'in'} {self.distance}")
        if self.trial:
            parts.append(f"in {self.trial.noun} {self.trial.number}")
        return "".join(f" {part}" for part in parts)

    def passes_through(self, pattern: str) -> bool:
        return _passes_through(self.event.frames, pattern)


def _passes_through(frames: list[LoggedFrame], pattern: str) -> bool:
    return any(re.search(pattern, f"{frame.file}:{frame.function}".replace("\\", "/")) for frame in frames)


def _phase(frames: list[LoggedFrame]) -> str | None:
    if not frames:
        return None
    phase = next((phase for phase, pattern in _PHASES if _passes_through(frames, pattern)), None)
    calls = {"backward": r"\.backward\(", "optimizer": r"opt\w*\.step\(", "load": r"torch\.load\("}
    return phase or next((phase for phase, call in calls.items() if re.search(call, frames[-1].code)), None)


def _trial(log: ParsedLog, episode: Episode) -> tuple[LoggedTrial | None, bool]:
    """The trial that failed, and whether one ran before it."""
    line = episode.root.line
    before = [trial for trial in log.trials if trial.line <= line]
    trial = before[-1] if before else None
    if trial is None or trial.has_finished:
        # Optuna names the trial that failed only after its traceback, if the objective printed that itself.
        later = next((one for one in log.trials if one.line > line and one.counts_from_zero), None)
        trial = trial._replace(number=trial.number + 1) if trial else later
    if trial is None:
        return None, False
    has_earlier = any(one.noun == trial.noun and one.number < trial.number for one in before)
    return trial, has_earlier or trial.number >= (1 if trial.counts_from_zero else 2)


def _rank(episode: Episode) -> int | None:
    root, blame = episode.root, episode.blame
    if root.sign.is_from_outside and blame and blame.was_killed:
        return blame.rank  # the launcher's other lines count within one node
    ranks = (event.rank for event in (root, *episode.events) if event.sign.where == root.sign.where)
    fallback = blame.rank if blame and not root.sign.is_from_outside else None
    return next((rank for rank in ranks if rank is not None), fallback)


def _was_just_resumed(log: ParsedLog, episode: Episode) -> bool:
    event = episode.root
    resumes = [resume for resume in log.resumes if resume.line < event.line]
    if not resumes:
        return False
    resume = resumes[-1]
    marks = progress_between(log, resume.line, event.line)
    if resume.time_s and event.time_s and event.time_s - resume.time_s > _RESUME_S:
        return False
    if not marks:
        losses = sum(resume.line < line < event.line for line in log.loss_lines)
        traceback_lines = 3 * len(event.frames) * len(episode.echoes)
        return losses <= _RESUME_LOSSES and event.line - resume.line <= _RESUME_LINES + traceback_lines
    # A resumed progress bar shows 0 before it jumps to where it was.
    steps = [mark.step for mark in marks if mark.step]
    named = [one.step for one in resumes if one.step and steps and one.step <= steps[0] and one.line > resume.line - 20]
    steps_since = max(steps) - max(named, default=min(steps)) if steps else 0
    epochs = {mark.epoch for mark in marks if mark.epoch is not None}
    return steps_since <= _RESUME_STEPS and len(epochs) <= 1


def read_context(log: ParsedLog, episode: Episode) -> FailureContext:
    event = episode.root
    frame = next((frame for frame in reversed(event.frames) if frame.is_users), None)
    trial, has_earlier_trials = _trial(log, episode)
    # Steps of an earlier trial, or from before a restart, say nothing of this one.
    starts = [one.line for one in log.trials if trial and (one.has_finished or one.number < trial.number)]
    starts += [resume.line for resume in log.resumes]
    marks = progress_between(log, max((line for line in starts if line < event.line), default=-1), event.line)
    return FailureContext(
        event=event,
        setup=log.setup,
        phase=_phase(event.frames),
        location=(f"{frame.file}:{frame.line}" if frame.line else frame.file) if frame else None,
        rank=_rank(episode),
        progress=marks[-1] if marks else None,
        trial=trial,
        has_earlier_trials=has_earlier_trials,
        was_just_resumed=_was_just_resumed(log, episode),
    )
