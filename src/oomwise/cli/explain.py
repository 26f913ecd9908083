"""`oomwise explain`"""

import gc
import json
import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

import click

from oomwise._base.collector import collector_paused
from oomwise._base.errors import say
from oomwise.cli.paths import ANY_PATH
from oomwise.cli.progress import showing_progress


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--html", type=ANY_PATH, metavar="FILE", help="Also write the verdict with pictures, as one file.")
@click.option("--follow", is_flag=True, help="Show a running job's memory until it ends.")
@click.option("--all", "everything", is_flag=True, help="Show every finding and note in full.")
@click.argument("source", required=False, type=ANY_PATH, metavar="[RECORDING | LOG | SNAPSHOT | -]")
def explain(as_json: bool, html: str | None, follow: bool, everything: bool, source: str | None) -> None:
    """Give the verdict on a recording, a log, a CUDA snapshot, or a paste (-).

    The default is the latest recording under .oomwise/.
    """
    from oomwise.api.diagnosis import diagnose_path

    if source is None:
        from oomwise.evidence.reader import latest_recording

        source = str(latest_recording())
        say(f"reading {source}")
    if html is not None:
        from oomwise.report.html.saving import check_target, save_page

        check_target(html, source)
    is_typed = source == "-" and sys.stdin is not None and sys.stdin.isatty()
    if follow:
        _follow(Path(source), as_json)
    elif is_typed:
        say(f"paste the error, then press {'Ctrl-Z and Enter' if os.name == 'nt' else 'Ctrl-D'} on a new line")
    with showing_progress(not is_typed), collector_paused() if os.path.isdir(source) else nullcontext():
        case = diagnose_path(source)
        pictures = None if html is None else case.draw()
        gc.freeze()  # the command is about to end, and a collection would go through all that it read
    if as_json:
        click.echo(json.dumps(case.report.to_dict(), indent=2))
    else:
        from oomwise.report.terminal import show

        # What came through a pipe cannot be read again, so nothing is held back for a second command.
        everything |= source == "-" or not (os.path.isfile(source) or os.path.isdir(source))
        path = os.path.join(os.curdir, source) if source.startswith("-") else source
        show(case.report, everything=everything, more_command=f"oomwise explain --all {shlex.quote(path)}")
    if html is not None and pictures is not None:
        save_page(html, case.report, pictures, source)
        say(f"wrote {html}")


def _follow(folder: Path, as_json: bool) -> None:
    from oomwise.api.following import follow
    from oomwise.report.live import LiveView

    with LiveView(sys.stderr if as_json else sys.stdout) as view:
        follow(folder, view.update)
