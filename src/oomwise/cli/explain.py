"""`oomwise explain`"""

import gc
import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

import click

from oomwise._base.errors import say
from oomwise._base.gc_pause import gc_paused
from oomwise.cli.options import ANY_PATH, json_option, print_json
from oomwise.cli.progress import showing_progress


@click.command()
@json_option
@click.option("--html", type=ANY_PATH, metavar="FILE", help="Also write the report with charts, as one HTML file.")
@click.option("--follow", is_flag=True, help="Show a running job's memory until it ends.")
@click.option("--all", "everything", is_flag=True, help="Show every finding and note in full.")
@click.argument("source", required=False, type=ANY_PATH, metavar="[RECORDING | LOG | SNAPSHOT | -]")
def explain(as_json: bool, html: str | None, follow: bool, everything: bool, source: str | None) -> None:
    """Find the cause of an OOM in a recording, log or snapshot.

    Pass - to paste an error. With no argument, it reads the latest recording under .oomwise/.
    """
    from oomwise.api.diagnosis import diagnose_path

    if source is None:
        from oomwise.evidence.reader import latest_recording

        source = str(latest_recording())
        say(f"reading {source}")
    if html is not None:
        from oomwise.report.html.saving import check_target, save_page

        check_target(html, source)
    is_pasted = source == "-" and sys.stdin is not None and sys.stdin.isatty()
    if follow:
        _follow(Path(source), as_json)
    elif is_pasted:
        say(f"paste the error, then press {'Ctrl-Z and Enter' if os.name == 'nt' else 'Ctrl-D'} on a new line")
    with showing_progress(not is_pasted), gc_paused() if os.path.isdir(source) else nullcontext():
        diagnosis = diagnose_path(source)
        pictures = None if html is None else diagnosis.draw()
        gc.freeze()  # the command is about to end, and garbage collection would walk all that it read
    if as_json:
        print_json(diagnosis.report.to_dict())
    else:
        from oomwise.report.terminal import show

        # A pipe cannot be read again with --all, so everything is shown now.
        everything |= source == "-" or not (os.path.isfile(source) or os.path.isdir(source))
        path = os.path.join(os.curdir, source) if source.startswith("-") else source
        show(diagnosis.report, everything=everything, more_command=f"oomwise explain --all {shlex.quote(path)}")
    if html is not None and pictures is not None:
        save_page(html, diagnosis.report, pictures, source)
        say(f"wrote {html}")


def _follow(folder: Path, as_json: bool) -> None:
    from oomwise.api.following import follow
    from oomwise.report.live import LiveView

    with LiveView(sys.stderr if as_json else sys.stdout) as view:
        follow(folder, view.update)
