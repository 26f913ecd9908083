"""The answer of `oomwise replay` on a terminal."""

import sys

from rich.console import RenderableType
from rich.text import Text

from oomwise._base.errors import printable
from oomwise.diagnose.findings import ReplayReport
from oomwise.report.screen import open_console, write_parts
from oomwise.report.tables import replay_table


def show_replay(report: ReplayReport) -> None:
    if report.out_of_memory:
        verdict = Text("does not fit.", "bold red")
    else:
        has_limit = all(device["capacity"] for device in report.devices.values())
        verdict = Text("fits." if has_limit else "replayed with no limit.", "bold green")
    parts: list[RenderableType] = [Text.assemble(("oomwise: ", "bold"), verdict, " ", printable(report.outcome))]
    parts += [replay_table(index, device) for index, device in report.devices.items()]
    parts += [Text("\n".join(["", *map(printable, report.notes)]))] if report.notes else []
    write_parts(open_console(sys.stdout), parts)
