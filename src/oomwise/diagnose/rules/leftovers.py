"""What a notebook holds now, and the `leak` of what its shell keeps unasked: outputs and the last traceback."""

from collections.abc import Iterator

from oomwise._base.sizes import MIB, format_size
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.evidence.records import LAST_TRACEBACK, Holder, NotebookInventory

_SMALLEST_BYTES = MIB
_MOST_NAMED = 6
_FIX = "# This forgets the last traceback and every Out[n], and leaves your variables:\n%oomwise clear"


def diagnose(subject: ProcessView) -> Iterator[Result]:
    inventory = subject.process.last(NotebookInventory)
    if inventory is None:
        return
    for device in subject.devices:
        if everything := _listed([*inventory.holders, *inventory.leftovers], device):
            yield f"Held now ({subject.where(device)}): {everything}."
        tracebacks = [one for one in inventory.leftovers if one.path == LAST_TRACEBACK]
        outputs = [one for one in inventory.leftovers if one.path != LAST_TRACEBACK]
        yield from _kept(subject, device, tracebacks, "The last error's traceback keeps its functions' variables")
        yield from _kept(subject, device, outputs, "The notebook keeps every value that a cell has shown")


def made_by_the_failure(subject: ProcessView) -> tuple[str, ...]:
    """A traceback is in the way of the next try, but it did not bring about its own error."""
    return (LAST_TRACEBACK,) if subject.process.last(NotebookInventory) else ()


def _listed(holders: list[Holder], device: str) -> str:
    largest = sorted(holders, key=lambda holder: -holder.bytes.get(device, 0))[:_MOST_NAMED]
    sizes = ((holder.path, holder.bytes.get(device, 0)) for holder in largest)
    return ", ".join(f"`{path}` {format_size(size)}" for path, size in sizes if size >= _SMALLEST_BYTES)


def _kept(subject: ProcessView, device: str, holders: list[Holder], why: str) -> Iterator[Finding]:
    size_bytes = sum(holder.bytes.get(device, 0) for holder in holders)
    if not subject.matters(device, size_bytes):
        return
    largest = max(holders, key=lambda holder: holder.bytes.get(device, 0))
    yield Finding(
        cause="leak",
        where=subject.where(device),
        bytes=size_bytes,
        holder=largest.path,
        summary=f"{why}: {format_size(size_bytes)} that no variable of yours holds.",
        evidence=[f"{_listed(holders, device)}."] * (len(holders) > 1)
        + [f"Most of it is `{name}`." for name in largest.heavy_fields],
        fix=_FIX,
    )
