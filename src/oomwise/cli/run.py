"""`oomwise run`"""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from oomwise._base.errors import OomwiseError, say
from oomwise._base.job_environment import LOGGERS_VARIABLE, PROTECT_VARIABLE, SIMULATE_VARIABLE
from oomwise._base.sizes import parse_size
from oomwise.cli.paths import ANY_PATH

if TYPE_CHECKING:
    from oomwise.supervise.job import Job

_FINDING_IN_STRICT_MODE = 3


class JobCommand(click.Command):
    """Everything after the script, `-m` or `--` is the job's, even if it looks like an option of ours."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {name for option in self.params if not getattr(option, "is_flag", True) for name in option.opts}
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] not in ("-m", "--"):
            index += 2 if args[index] in takes_value else 1
        return super().parse_args(ctx, [*args[:index], "--", *args[index:]] if args[index:] else args)


def job_from(words: tuple[str, ...]) -> "Job":
    from oomwise.supervise.job import Job

    match words:
        case ("-m", module, *arguments):
            return Job.module(module, arguments)
        case ("--", _, *_):
            return Job.program(list(words[1:]))
        case (script, *arguments) if script not in ("-m", "--"):
            return Job.script(script, arguments)
    raise OomwiseError("nothing to run: give a script, `-m MODULE` or `-- COMMAND`")


def run_and_report(job: "Job", out: Path | None, host_limit_bytes: int | None, trace: bool, strict: bool) -> int:
    from oomwise.supervise.job import run_job

    exit_code, recording = run_job(job, out, host_limit_bytes, trace)
    try:
        from oomwise._base.wording import count
        from oomwise.diagnose.recording.explain import explain_recording
        from oomwise.evidence.reader import launches_beside
        from oomwise.report.terminal import show

        report = explain_recording(recording)
        if others := launches_beside(recording):
            command = f"oomwise explain {shlex.quote(str(recording.folder))}"
            report.notes.insert(0, f"{count(others, 'other launch')} ran beside this one. For all of them: {command}")
        if strict and exit_code == 0 and report.findings:
            exit_code = _FINDING_IN_STRICT_MODE
        show(report, to_stderr=True, more_command=f"oomwise explain --all {shlex.quote(str(recording.folder))}")
    except OSError:
        pass  # standard error is closed or full, and the exit code must still be the job's
    except Exception as error:
        say(f"warning: no verdict ({error!r}); the recording is in {recording.folder}")
    return exit_code


@click.command(cls=JobCommand)
@click.option(
    "--out",
    type=click.Path(readable=False, path_type=Path),
    metavar="DIR",
    help="Record here. Default: a new folder under .oomwise/.",
)
@click.option("--host-limit", metavar="SIZE", help="Kill the job when it passes SIZE, as a container would.")
@click.option(
    "--simulate-gpu", metavar="SIZE", help="Compute on the CPU, and run out of memory as a GPU of SIZE would."
)
@click.option("--trace", is_flag=True, help="Keep the GPU allocator's recent history too.")
@click.option("--protect", is_flag=True, help="Make a framework's steps survive running out of memory.")
@click.option("--to-loggers", is_flag=True, help="Send memory and its forecast to Trainer's or Lightning's loggers.")
@click.option("--strict", is_flag=True, help="Exit with 3 if a job that succeeded has a finding.")
@click.argument("words", nargs=-1, type=ANY_PATH, metavar="(SCRIPT | -m MODULE | -- COMMAND) [ARGS]...")
def run(
    out: Path | None,
    host_limit: str | None,
    simulate_gpu: str | None,
    trace: bool,
    protect: bool,
    to_loggers: bool,
    strict: bool,
    words: tuple[str, ...],
) -> int:
    """Run a training job unchanged, and name the cause of its memory problem."""
    host_limit_bytes = None if host_limit is None else parse_size(host_limit)
    job = job_from(words)
    if simulate_gpu is not None:
        from oomwise.allocator.settings import settings_from_environment

        settings_from_environment(os.environ)  # to refuse bad ones before the job starts
        job.variables.update({SIMULATE_VARIABLE: str(parse_size(simulate_gpu)), "CUDA_VISIBLE_DEVICES": ""})
    if protect:
        job.variables[PROTECT_VARIABLE] = "1"
    if to_loggers:
        job.variables[LOGGERS_VARIABLE] = "1"
    return run_and_report(job, out, host_limit_bytes, trace, strict)
