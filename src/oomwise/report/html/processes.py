"""Tables of a recording's ranks and processes."""

from collections.abc import Iterator

from oomwise._base.devices import HOST
from oomwise.diagnose.findings import Finding
from oomwise.diagnose.recording.attempts import Attempt
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.diagnose.recording.rank_failures import find_rank_failures, first_to_fail
from oomwise.evidence.records import Model, NotebookInventory, ProcessExit, Sample, Workers
from oomwise.report.html.pictures import PROCESSES, SizeCell, Table

_MOST_ROWS = 2048

# Each finding, with a process that has it.
Owned = list[tuple[Finding, ProcessView | None]]


def tabulate_processes(attempts: list[Attempt], findings: Owned) -> Iterator[Table]:
    views = [view for attempt in reversed(attempts) for view in attempt.views]
    if not views:
        return
    yield from _inventory(views[0])
    yield _trainers(attempts, views, findings)
    yield from _fullest_moment(next((one for one in views if one.death), views[0]))


def _inventory(view: ProcessView) -> Iterator[Table]:
    inventory = view.process.last(NotebookInventory)
    holders = [*inventory.holders, *inventory.leftovers] if inventory else []
    sizes = [(holder.bytes.get(device, 0), holder, device) for holder in holders for device in view.devices]
    sizes = sorted((entry for entry in sizes if entry[0] >= 2**20), key=lambda entry: -entry[0])
    if sizes:
        rows: list[list[str | SizeCell]] = [
            [holder.path, holder.type, view.where(device), SizeCell(size, sizes[0][0])]
            for size, holder, device in sizes
        ]
        caption = "Memory that several names lead to is counted under the first."
        yield Table("inventory", "What holds memory now", ["Name", "Type", "Where", "Size"], rows, caption)


def _device_peak(view: ProcessView) -> int:
    return max(map(view.peak, view.accelerators), default=0)


def _trainers(attempts: list[Attempt], views: list[ProcessView], findings: Owned) -> Table:
    """The suspects first."""
    host_scale, device_scale = max(one.peak(HOST) for one in views), max(map(_device_peak, views))
    rows: list[dict[str, str | SizeCell]] = []
    for number, attempt in reversed(list(enumerate(attempts, 1))):
        endings = _endings(attempt)
        named = [(at, set(one.ranks or ())) for at, (one, owner) in enumerate(findings, 1) if owner in attempt.views]
        rows += [
            {
                "Attempt": str(number) if len(attempts) > 1 else "",
                "Rank": "" if one.rank is None else str(one.rank),
                "Node": one.node,
                "PID": str(one.process.header.pid),
                "Steps": f"{one.steps_done:,}",
                "Device peak": SizeCell(_device_peak(one), device_scale) if one.accelerators else "",
                "Host peak": SizeCell(one.peak(HOST), host_scale) if one.peak(HOST) else "",
                "Findings": ", ".join(str(at) for at, ranks in named if one.rank in ranks),
                "Ending": endings.get(id(one)) or _ending(one),
            }
            for one in attempt.views
        ]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    cells = [[row[heading] for heading in headings] for row in rows[:_MOST_ROWS]]
    caption = f"The first {_MOST_ROWS:,} of {len(rows):,}." if len(rows) > _MOST_ROWS else ""
    return Table(PROCESSES, "Processes and ranks", headings, cells, caption)


def _endings(attempt: Attempt) -> dict[int, str]:
    failures = find_rank_failures(attempt)
    first = len(first_to_fail(failures)) if failures else 0
    return {
        id(failure.view): f"{failure.how}, {'first' if at < first else 'later'}" for at, failure in enumerate(failures)
    }


def _ending(view: ProcessView) -> str:
    ended = view.process.last(ProcessExit)
    if view.death:
        return "ran out of memory" if view.death.failure else "killed"
    if ended is not None:
        return f"raised {ended.error}" if ended.error else "exited"
    return "running" if view.launch.running else "not recorded"


def _fullest_moment(view: ProcessView) -> Iterator[Table]:
    sweep = max((one for one in view.launch.all(Sample) if one.processes), key=lambda one: one.total, default=None)
    if sweep is None or len(sweep.processes) < 2:
        return
    roles = {view.launch.header.pid: "launcher"} if view.launch.header else {}
    for process in view.launch.processes:
        name = "trainer" if process.header.rank is None else f"rank {process.header.rank}"
        roles |= {pid: f"worker of {name}" for record in process.all(Workers) for pid in record.pids}
        if process.header.rank is not None or process.all(Model):
            roles[process.header.pid] = name
    scale = max(one.resident for one in sweep.processes)
    rows: list[list[str | SizeCell]] = [
        [
            roles.get(one.pid, "other"),
            str(one.pid),
            *("" if size is None else SizeCell(size, scale) for size in one[1:]),
        ]
        for one in sorted(sweep.processes, key=lambda one: -(one.proportional or one.resident))[:_MOST_ROWS]
    ]
    caption = "Resident counts a shared page in every process, proportional divides it up, and private leaves it out."
    headings = ["Process", "PID", "Resident", "Proportional", "Private"]
    yield Table("host-processes", f"Every process on {view.node}, at the fullest reading", headings, rows, caption)
