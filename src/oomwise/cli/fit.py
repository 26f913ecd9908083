"""`oomwise fit`"""

import os

import click

from oomwise._base import progress
from oomwise._base.errors import OomwiseError, say
from oomwise._base.sizes import MIB, format_size, parse_size
from oomwise.cli.options import ANY_PATH, JobCommand, job_from, json_option, print_json
from oomwise.cli.progress import showing_progress
from oomwise.diagnose.policy import USUAL_CONTEXT_BYTES

_DOES_NOT_FIT = 1
_CONTEXT = f"{USUAL_CONTEXT_BYTES // MIB}MiB"


@click.command(cls=JobCommand)
@click.option("--gpu", metavar="SIZE_OR_NAME", help="The GPU, such as 24GiB or a100-80gb.")
@click.option("--context", default=_CONTEXT, show_default=True, metavar="SIZE", help="Memory for CUDA's context.")
@click.option("--steps", type=click.IntRange(1), help="Optimizer steps to run. Default: 3, or 2 if they are slow.")
@click.option("--show-output", is_flag=True, help="Show the script's own output, on standard error.")
@json_option
@click.argument("words", nargs=-1, type=ANY_PATH, metavar="(SCRIPT | -m MODULE) [ARGS]...")
def fit(
    gpu: str | None, context: str, steps: int | None, show_output: bool, as_json: bool, words: tuple[str, ...]
) -> int:
    """Predict whether a script fits on a GPU, without using one.

    It exits with 1 if the script does not fit.
    """
    from oomwise.allocator.settings import settings_from_environment
    from oomwise.diagnose.verdicts.fit import explain_rehearsal
    from oomwise.evidence.cards import find_card
    from oomwise.supervise.fit_job import rehearse
    from oomwise.supervise.trial_run import guard_warning

    card, job = None if gpu is None else find_card(gpu), job_from(words)
    context_bytes = 0 if context == "0" else parse_size(context)
    if card is not None and card.total_memory <= context_bytes:
        raise OomwiseError(f"CUDA's context alone takes {format_size(context_bytes)}: raise --gpu, or lower --context")
    settings_from_environment(os.environ)  # rejects bad settings before the script starts
    if warning := guard_warning():
        say(warning)
    with showing_progress(not show_output):
        progress.note(f"running {job.name} with tensor shapes only")
        rehearsal = rehearse(job, card or find_card("a100-80gb"), steps, show_output)
        progress.note("replaying its allocations on the GPU's allocator")
        report = explain_rehearsal(rehearsal, job.name, card, context_bytes)
    if as_json:
        print_json(report.to_dict())
    else:
        from oomwise.report.fit import show_fit

        show_fit(report)
    return _DOES_NOT_FIT if report.out_of_memory else 0
