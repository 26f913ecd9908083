"""Runs a script's shape-only run for `oomwise fit` in a separate process, as a trial run."""

import json
import signal
import sys
import tempfile
from typing import IO, Any

from oomwise._base.errors import OomwiseError
from oomwise._base.job_environment import FIT_VARIABLE
from oomwise.evidence.cards import Card
from oomwise.evidence.rehearsal import NO_ROOM_EXIT_CODE, RESULT_PATTERN, Rehearsal, RehearsalPlan
from oomwise.supervise.job import Job
from oomwise.supervise.trial_run import scratch_folder, trial_run

_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    # A dispatch mode does not see other threads, which would really load the weights.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
}
_TAIL_BYTES = 4096


def rehearse(job: Job, card: Card, steps: int | None, shows_output: bool) -> Rehearsal:
    with scratch_folder() as folder, tempfile.TemporaryFile(dir=folder) as log:
        variables = _VARIABLES | {FIT_VARIABLE: json.dumps(RehearsalPlan(str(folder), steps, card))}
        output: IO[Any] = sys.stderr if shows_output else log
        with trial_run(job.command, variables, stdout=output, stderr=output, kept=[folder]) as process:
            exit_code = process.wait() or 0
        if exit_code == NO_ROOM_EXIT_CODE:
            raise OomwiseError(f"there is no room for the result in {folder.parent}: free some space, or set TMPDIR")
        results = [Rehearsal.load(path) for path in folder.glob(RESULT_PATTERN)]
        rehearsal = max(results, key=lambda one: (one.ending == "unmodelled", len(one.events)), default=None)
        if exit_code and (rehearsal is None or rehearsal.ending == "finished"):
            log.seek(max(0, log.tell() - _TAIL_BYTES))
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2][-200:]
            how = f"by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"with exit code {exit_code}"
            raise OomwiseError(f"{job.name} ended {how} ({last_line or 'no output'}): add --show-output to see why")
    if rehearsal is None:
        raise OomwiseError(f"{job.name} never imported torch, so there is nothing to fit: pass the training script")
    return rehearsal
