"""Draws the device at the failed allocation as a bar, with the request beside it on the same scale."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rich.text import Text

from oomwise._base.sizes import format_size

_WIDEST_CELLS = 60
_NARROWEST_CELLS = 10
_CAPTION_COLUMNS = 34
_ROUNDING_SHARE = 1e-6
_GAP = "   "


class _Part(NamedTuple):
    """A part of the bar. Each has its own character, so that the bar needs no colour."""

    name: str
    character: str
    ascii_character: str
    style: str


_LIVE = _Part("live tensors", "█", "#", "blue")
_SPARE = _Part("reserved but unusable", "▒", "=", "yellow")
_OTHERS = _Part("other processes", "▓", "%", "magenta")
_REST = _Part("context and the rest", "░", ":", "dim")
_FREE = _Part("free", "·", ".", "green")
_REQUEST = _Part("request", "+", "+", "bold red")


def split_device(figures: Mapping[str, int | None], capacity: int) -> dict[_Part, int]:
    allocated, reserved = figures.get("allocated"), figures.get("reserved")
    spare = max(0, reserved - allocated) if reserved is not None and allocated is not None else None
    known = {_LIVE: allocated, _SPARE: spare, _OTHERS: figures.get("other_processes"), _FREE: figures.get("free")}
    sizes = {part: size for part, size in known.items() if size is not None}
    if not sizes:
        return {}
    if (rest := capacity - sum(sizes.values())) > capacity * _ROUNDING_SHARE:
        is_complete = all(part in sizes for part in (_LIVE, _SPARE, _FREE))
        sizes[_REST if is_complete else _REST._replace(name="not stated")] = rest
    if _FREE in sizes:
        sizes[_FREE] = sizes.pop(_FREE)
    return sizes


def is_free(part: _Part) -> bool:
    return part is _FREE


def _cells(sizes: list[int], width: int) -> list[int]:
    """Returns each part's width. It rounds the edges, not the widths, so that they add up."""
    edges = [round(width * sum(sizes[:end]) / sum(sizes)) for end in range(len(sizes) + 1)]
    return [edges[index + 1] - edges[index] for index in range(len(sizes))]


def draw_bar(figures: Mapping[str, int | None], columns: int, is_ascii: bool) -> Iterator[tuple[str, Text]]:
    """Yields labelled rows of at most `columns`, or none if the figures are too few."""
    capacity = figures.get("capacity")
    if not capacity or not (sizes := split_device(figures, capacity)):
        return
    width = max(_NARROWEST_CELLS, min(_WIDEST_CELLS, columns - _CAPTION_COLUMNS))

    def run(part: _Part, cells: int) -> tuple[str, str]:
        return (part.ascii_character if is_ascii else part.character) * cells, part.style

    runs = map(run, sizes, _cells(list(sizes.values()), width))
    yield "device", Text.assemble("[", *runs, f"] {format_size(capacity)}")
    if requested := figures.get("requested"):
        cells = max(1, round(width * requested / sum(sizes.values())))
        times = f", {requested / capacity:,.0f} × the device" if requested >= 2 * capacity else ""
        bar = run(_REQUEST, min(cells, width))
        yield "request", Text.assemble(" ", bar, ">" if cells > width else "", f" {format_size(requested)}{times}")
    row = Text()
    for part, size in sizes.items():
        entry = Text.assemble(run(part, 1), f" {part.name} {format_size(size)}")
        if row and len(row) + len(_GAP) + len(entry) > columns:
            yield "", row
            row = Text()
        row = Text.assemble(row, _GAP if row else "", entry)
    yield "", row
