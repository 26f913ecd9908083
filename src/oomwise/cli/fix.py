"""`oomwise fix`"""

from typing import TYPE_CHECKING

import click

from oomwise._base.errors import say
from oomwise._base.sizes import parse_size
from oomwise.cli.options import (
    ANY_PATH,
    JobCommand,
    host_limit_option,
    job_from,
    json_option,
    print_json,
    simulate_gpu_option,
)
from oomwise.cli.progress import showing_progress

if TYPE_CHECKING:
    from oomwise.fix.runs import Runner

_PROBLEM_REMAINS = 1


def fix_and_report(runner: "Runner", *, applies: bool = False, is_unsafe: bool = False, as_json: bool = False) -> int:
    """Searches for a patch, prints it with its proof, and returns the exit code for the command."""
    from oomwise.fix.apply import apply_edits
    from oomwise.fix.outcome import outcome_of
    from oomwise.fix.search import Search
    from oomwise.fix.summary import show_diff, show_summary
    from oomwise.supervise.trial_run import guard_warning

    if warning := guard_warning():
        say(warning)
    with showing_progress():
        outcome = outcome_of(Search(runner), is_unsafe)
    if not as_json:
        show_diff(outcome)
    try:
        if applies and outcome.diff:
            apply_edits(outcome.state.project)
            outcome.is_applied = True
    finally:  # the runs may have taken hours
        if as_json:
            print_json(outcome.to_dict())
    if not as_json:
        show_summary(outcome, is_unsafe)
    return 0 if outcome.is_solved else _PROBLEM_REMAINS


@click.command(cls=JobCommand)
@click.option("--apply", is_flag=True, help="Write the patch to your files.")
@click.option("--unsafe", is_flag=True, help="Also take edits that change results, or cannot be verified.")
@click.option("--steps", type=click.IntRange(1), help="End each run after this many steps. Default: run to the end.")
@json_option
@host_limit_option
@simulate_gpu_option
@click.argument("words", nargs=-1, type=ANY_PATH, metavar="(SCRIPT | -m MODULE | -- COMMAND) [ARGS]...")
def fix(
    apply: bool,
    unsafe: bool,
    steps: int | None,
    as_json: bool,
    host_limit: str | None,
    simulate_gpu: str | None,
    words: tuple[str, ...],
) -> int:
    """Write a patch for a job's memory problem, and prove that it keeps the results.

    It runs the job several times, and discards all that those runs write. It exits with 1 if a problem remains.
    """
    from oomwise.fix.runs import Runner

    runner = Runner(job_from(words, simulate_gpu), None if host_limit is None else parse_size(host_limit), steps)
    if steps is None:
        say("each run goes to the job's end. For a long job, stop with Ctrl-C and add --steps 100")
    return fix_and_report(runner, applies=apply, is_unsafe=unsafe, as_json=as_json)
