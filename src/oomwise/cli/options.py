"""The arguments and options that several commands share."""

import contextlib
import json
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from oomwise._base.errors import OomwiseError, say
from oomwise._base.job_environment import SIMULATE_VARIABLE
from oomwise._base.sizes import parse_size

if TYPE_CHECKING:
    from oomwise.supervise.job import Job

# It completes as a path in a shell, but checks nothing, since each command has clearer messages of its own.
ANY_PATH = click.Path(readable=False, allow_dash=True)

_printed: list[bool] = []

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
host_limit_option = click.option(
    "--host-limit", metavar="SIZE", help="Kill the job if its RAM exceeds SIZE, as a container would."
)
simulate_gpu_option = click.option(
    "--simulate-gpu", metavar="SIZE", help="Compute on the CPU, and run out of memory as a GPU of SIZE would."
)
network_option = click.option(
    "--network", "may_use_network", is_flag=True, help="Let the script use the network for more than downloads."
)
unguarded_option = click.option(
    "--unguarded", is_flag=True, help="Run the script even where this system cannot guard your files or the network."
)


def confirm_guard(may_use_network: bool, may_be_unguarded: bool) -> None:
    """Says what a trial run forbids or leaves unguarded. If it could do harm, it asks before the run starts."""
    from oomwise.supervise.trial_run import guard_warnings, unguarded

    for warning in guard_warnings(may_use_network):
        say(warning)
    if unguarded(may_use_network) and not may_be_unguarded:
        has_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
        if not (has_terminal and click.confirm("Run it all the same?", err=True)):
            raise OomwiseError("the script was not run: to run it without a guard, add --unguarded")


def print_json(result: object) -> None:
    _printed.append(True)
    click.echo(json.dumps(result, indent=2))


def print_json_error(
    command: click.Command | None, args: list[str], message: str, details: Mapping[str, object]
) -> None:
    """Prints the object that stands for an answer, if the command was asked for one and has printed none."""
    own = args[: command.first_job_word(args)] if isinstance(command, JobCommand) else args
    if "--json" in own and not _printed:
        with contextlib.suppress(OSError):
            print_json({"error": message, **details})


class JobCommand(click.Command):
    """A command that leaves everything after the script, `-m` or `--` to the job, even options that match ours."""

    def first_job_word(self, args: list[str]) -> int:
        takes_value = {name for option in self.params if not getattr(option, "is_flag", True) for name in option.opts}
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] not in ("-m", "--"):
            index += 2 if args[index] in takes_value else 1
        return index

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        index = self.first_job_word(args)
        return super().parse_args(ctx, [*args[:index], "--", *args[index:]] if args[index:] else args)


def job_from(words: tuple[str, ...], simulate_gpu: str | None = None) -> "Job":
    job = _parse_job(words)
    if simulate_gpu is not None:
        from oomwise.allocator.settings import settings_from_environment

        settings_from_environment(os.environ)  # rejects bad settings before the job starts
        job.variables.update({SIMULATE_VARIABLE: str(parse_size(simulate_gpu)), "CUDA_VISIBLE_DEVICES": ""})
    return job


def _parse_job(words: tuple[str, ...]) -> "Job":
    from oomwise.supervise.job import Job

    match words:
        case ("-m", module, *arguments):
            return Job.module(module, arguments)
        case ("--", _, *_):
            return Job.program(list(words[1:]))
        case (script, *arguments) if script not in ("-m", "--"):
            return Job.script(script, arguments)
    raise OomwiseError("nothing to run: give a script, `-m MODULE` or `-- COMMAND`")
