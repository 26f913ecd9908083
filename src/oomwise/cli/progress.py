"""Draws the progress of long work on standard error, if that is a terminal."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from oomwise._base import progress as stages
from oomwise._base.errors import printable

_QUIET_S = 0.7
_FRAME_S = 0.1


@contextlib.contextmanager
def showing_progress(is_wanted: bool = True) -> Iterator[None]:
    """Draws a progress bar while the block runs. A quick block shows nothing, and does not import rich."""
    if not (is_wanted and sys.stderr is not None and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        yield
        return
    finished = threading.Event()
    thread = threading.Thread(target=_draw, args=(finished,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _draw(finished: threading.Event) -> None:
    if finished.wait(_QUIET_S):
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("oomwise: {task.description}", markup=False), BarColumn(), TaskProgressColumn()
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), **options) as progress:  # type: ignore[arg-type]
        task, label = None, None
        while not finished.wait(_FRAME_S):
            stage = stages.current
            if task is None or stage.label != label:
                if task is not None:
                    progress.remove_task(task)
                task, label = progress.add_task(printable(stage.label), total=stage.total), stage.label
            progress.update(task, completed=stage.done, total=stage.total, refresh=True)
