"""`oomwise explain`"""

import gc
import os
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

import click

from oomwise._base.errors import OomwiseError, say
from oomwise._base.gc_pause import gc_paused
from oomwise.cli.options import ANY_PATH, json_option, print_json
from oomwise.cli.progress import showing_progress


@click.command()
@json_option
@click.option("--html", type=ANY_PATH, metavar="FILE", help="Also write the report with charts, as one HTML file.")
@click.option("--follow", is_flag=True, help="Show a running job's memory until it ends.")
@click.option("--all", "everything", is_flag=True, help="Show every finding and note in full.")
@click.argument("sources", nargs=-1, type=ANY_PATH, metavar="[RECORDING | LOG... | FOLDER_OF_LOGS | SNAPSHOT | -]")
def explain(as_json: bool, html: str | None, follow: bool, everything: bool, sources: tuple[str, ...]) -> None:
    """Find the cause of an OOM in a recording, logs or a snapshot.

    Pass - to paste an error. With no argument, it reads the latest recording under .oomwise/.
    """
    from oomwise.api.diagnosis import diagnose_paths

    if follow and len(sources) > 1:
        raise OomwiseError("--follow shows one running job: pass only its recording")
    if not sources:
        from oomwise.evidence.reader import latest_recording

        sources = (str(latest_recording()),)
        say(f"reading {sources[0]}")
    source = sources[0]
    if html is not None:
        from oomwise.report.html.saving import check_target, save_page

        for path in sources:
            check_target(html, path)
    is_pasted = "-" in sources and sys.stdin is not None and sys.stdin.isatty()
    if follow:
        _follow(Path(source), as_json)
    elif is_pasted:
        say(f"paste the error, then press {'Ctrl-Z and Enter' if os.name == 'nt' else 'Ctrl-D'} on a new line")
    with showing_progress(not is_pasted), gc_paused() if os.path.isdir(source) else nullcontext():
        diagnosis = diagnose_paths(sources)
        pictures = None if html is None else diagnosis.draw()
        gc.freeze()  # the command is about to end, and garbage collection would walk all that it read
    if as_json:
        print_json(diagnosis.report.to_dict())
    else:
        from oomwise.report.terminal import show

        # A pipe cannot be read again with --all, so everything is shown now.
        everything |= any(path == "-" or not (os.path.isfile(path) or os.path.isdir(path)) for path in sources)
        paths = [os.path.join(os.curdir, path) if path.startswith("-") else path for path in sources]
        show(diagnosis.report, everything=everything, more_command=f"oomwise explain --all {shlex.join(paths)}")
    if html is not None and pictures is not None:
        save_page(html, diagnosis.report, pictures, source)
        say(f"wrote {html}")


def _follow(folder: Path, as_json: bool) -> None:
    from oomwise.api.following import follow
    from oomwise.report.live import LiveView

    with LiveView(sys.stderr if as_json else sys.stdout) as view:
        follow(folder, view.update)
