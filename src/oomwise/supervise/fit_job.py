"""Runs a script's shape-only run for `oomwise fit` in a separate process, and removes the files that it created."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

import psutil

from oomwise._base.errors import OomwiseError
from oomwise._base.job_environment import FIT_VARIABLE, python_path
from oomwise.evidence.cards import Card
from oomwise.evidence.rehearsal import JOURNAL_NAME, RESULT_PATTERN, Rehearsal, RehearsalPlan
from oomwise.supervise.job import Job

_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    # A dispatch mode does not see other threads, which would really load the weights.
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    # An experiment tracker would publish the placeholder losses.
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}
_TAIL_BYTES = 4096


def rehearse(job: Job, card: Card, steps: int | None, shows_output: bool) -> Rehearsal:
    with tempfile.TemporaryDirectory(prefix="oomwise-fit-") as name, tempfile.TemporaryFile() as log:
        plan, folder = RehearsalPlan(name, steps, card), Path(name)
        variables = os.environ | _VARIABLES | {"PYTHONPATH": python_path(), FIT_VARIABLE: json.dumps(plan)}
        output: IO[Any] = sys.stderr if shows_output else log
        try:
            exit_code = _run(job.command, variables, output)
            results = [Rehearsal.load(path) for path in folder.glob(RESULT_PATTERN)]
        finally:
            _remove_created_files(folder / JOURNAL_NAME)
        rehearsal = max(results, key=lambda one: (one.ending == "unmodelled", len(one.events)), default=None)
        if exit_code and (rehearsal is None or rehearsal.ending == "finished"):
            log.seek(max(0, log.tell() - _TAIL_BYTES))
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2][-200:]
            how = f"by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"with exit code {exit_code}"
            raise OomwiseError(f"{job.name} ended {how} ({last_line or 'no output'}): add --show-output to see why")
    if rehearsal is None:
        raise OomwiseError(f"{job.name} never imported torch, so there is nothing to fit: pass the training script")
    return rehearsal


def _run(command: list[str], variables: dict[str, str], output: IO[Any]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    process = psutil.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        return process.wait() or 0
    except BaseException:
        with contextlib.suppress(psutil.Error):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()
        raise


def _remove_created_files(journal: Path) -> None:
    """Removes the files and folders in the journal. A folder stays if it holds anything else."""
    paths = [json.loads(line) for line in journal.read_text().split("\n")[:-1]] if journal.exists() else []
    for path in sorted(paths, key=len, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(path) if os.path.isdir(path) and not os.path.islink(path) else os.remove(path)
