"""Tables of a device's figures."""

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from oomwise._base.errors import printable
from oomwise._base.sizes import format_mib, format_size
from oomwise._base.wording import count
from oomwise.diagnose.findings import ReplayedDevice, SnapshotDevice

_LINES_IN_BRIEF = 5


def grid(*right_aligned: bool) -> Table:
    table = Table.grid(padding=(0, 2))
    for is_right in right_aligned:
        table.add_column(justify="right" if is_right else "left", overflow="fold", no_wrap=is_right)
    return table


def lines_table(index: str, device: SnapshotDevice, everything: bool) -> RenderableType:
    """Lists what was live at the peak of a snapshot's trace, or else at its dump."""
    moment = "at the dump" if device["peak_allocated"] is None else "at its peak"
    total_bytes = device["peak_allocated"] or device["final_allocated"]
    table = grid(True, True, False)
    table.add_row(Text(format_size(total_bytes)), Text(""), Text(f"on GPU {index} {moment}"), style="bold")
    lines = device["lines"][: None if everything else _LINES_IN_BRIEF]
    rows = [(line["bytes"], f"{line['label']}, {count(line['blocks'], 'block')}") for line in lines]
    for size_bytes, label in [*rows, (total_bytes - sum(line["bytes"] for line in lines), "other lines")]:
        if size_bytes:
            table.add_row(
                Text(format_size(size_bytes)), Text(f"{size_bytes / total_bytes:.0%}"), Text(printable(label))
            )
    if len(floors := device["allocated_after_steps"] or []) > 1:
        change = f"after step 1, and {format_size(floors[-1])} after step {len(floors):,}"
        table.add_row(Text(format_size(floors[0])), Text(""), Text(change), style="bold")
    return Padding(table, (1, 0, 1, 2), expand=False)


def replay_table(index: str, device: ReplayedDevice) -> RenderableType:
    table = grid(False, False, True, True, True)
    headings = (f"GPU {index}", "fits", "peak reserved", "driver calls", "retries")
    table.add_row(*map(Text, headings), style="bold")
    for position, row in enumerate([device, *device["alternatives"]]):
        label = f"{position}. " if position else "recorded: " if device["alternatives"] else ""
        name = label + (row["settings"] or "defaults")
        fits = Text("no", "red") if row["out_of_memory"] else Text("yes" if row["capacity"] else "?", "green")
        figures = (format_mib(row["peak_reserved"]), f"{row['driver_calls']:,}", f"{row['retries']:,}")
        table.add_row(Text(name), fits, *map(Text, figures))
    return Padding(table, (1, 0, 0, 2), expand=False)
