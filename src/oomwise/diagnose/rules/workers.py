"""`worker-copy-on-write`, and leaks inside DataLoader workers. Workers are seen only from outside."""

from collections.abc import Iterator

from oomwise._base.devices import HOST
from oomwise._base.sizes import MIB, format_size
from oomwise._base.wording import as_expression, count
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.process_view import ProcessView
from oomwise.diagnose.rewrites import container_of
from oomwise.evidence.records import Holder, ProcessMemory, Sample, Workers

# A forked interpreter copies about this much of itself, whatever the dataset, so that much proves nothing.
_INTERPRETER_COPY_BYTES = 8 * MIB
_SMALLEST_DATASET_BYTES = 16 * MIB
_SMALLEST_WORKER_LEAK_BYTES = 128 * MIB
_FEWEST_SAMPLES = 6


def diagnose(subject: ProcessView) -> Iterator[Result]:
    by_loader: dict[int, list[Workers]] = {}
    for record in subject.process.all(Workers):
        by_loader.setdefault(record.loader, []).append(record)
    for starts in by_loader.values():
        start_of = {pid: start for start in starts for pid in start.pids}
        sweeps = [
            workers
            for sample in subject.launch.all(Sample)
            if (workers := [process for process in sample.processes if process.pid in start_of])
        ]
        yield from _copies(subject, starts, start_of, sweeps)
        yield from _leak(subject, starts[0], sweeps)


def _copied_bytes(worker: ProcessMemory, start: Workers) -> int:
    """Private memory that is not the worker's own growth was once shared with its parent."""
    if not start.forked:
        return worker.resident if worker.private is None else worker.private
    own_bytes = max(0, worker.resident - (start.inherited or worker.resident))
    return max(0, (worker.private or 0) - own_bytes)


def _copies(
    subject: ProcessView, starts: list[Workers], start_of: dict[int, Workers], sweeps: list[list[ProcessMemory]]
) -> Iterator[Result]:
    first = starts[0]
    dataset_bytes = sum(holder.python_bytes for holder in first.holders)
    if dataset_bytes < _SMALLEST_DATASET_BYTES or not sweeps:
        return
    totals = [sum(min(dataset_bytes, _copied_bytes(one, start_of[one.pid])) for one in sweep) for sweep in sweeps]
    size_bytes, holder, workers = max(totals), first.holders[0], len(first.pids)
    ceiling = f"{count(workers, 'worker')} can copy up to {format_size(workers * dataset_bytes)}"
    if not subject.matters(HOST, size_bytes - workers * _INTERPRETER_COPY_BYTES):
        yield f"`{holder.path}` is {format_size(dataset_bytes)} of Python objects, of which {ceiling} in a long epoch."
        return
    if not first.forked:
        how = "Each spawned worker gets a pickled copy of its own."
    elif len(starts) > 1:
        how = f"Reading an object dirties its page. The saw-tooth follows the {len(starts)} starts of the workers."
    else:
        how = "Reading an object dirties its page. Memory falls only when the workers restart, in a saw-tooth."
    yield Finding(
        cause="worker-copy-on-write",
        where="host",
        bytes=size_bytes,
        holder=holder.path,
        location=holder.site.location if holder.site else first.location,
        step=first.step or None,
        summary=f"DataLoader workers made {format_size(size_bytes)} of private copies of `{holder.path}`.",
        evidence=[f"The dataset is {format_size(dataset_bytes)} of Python objects; {ceiling}.", how],
        fix=_fix(holder),
    )


def _fix(holder: Holder) -> str:
    name = container_of(holder) or as_expression(holder.path)
    no_edit = "; or run with --protect" if holder.type == "list" else ""
    return f"# Once it is built{no_edit}:\nimport oomwise; {name} = oomwise.share({name})"


def _leak(subject: ProcessView, first: Workers, sweeps: list[list[ProcessMemory]]) -> Iterator[Result]:
    histories: dict[int, list[int]] = {}
    for sweep in sweeps:
        for worker in sweep:
            histories.setdefault(worker.pid, []).append(worker.resident)
    # A worker's start-up and its first batches are not growth, so only its last two thirds count.
    rises = {}
    for pid, history in histories.items():
        early, middle, last = (history[(len(history) - 1) * part // 3] for part in (1, 2, 3))
        if len(history) >= _FEWEST_SAMPLES and min(middle - early, last - middle) > (last - early) / 4:
            rises[pid] = last - early
    size_bytes = max((sum(rises.get(worker.pid, 0) for worker in sweep) for sweep in sweeps), default=0)
    if size_bytes >= _SMALLEST_WORKER_LEAK_BYTES and subject.matters(HOST, size_bytes):
        yield Finding(
            cause="leak",
            where="host",
            bytes=size_bytes,
            location=first.location,
            confidence="likely",
            summary=f"DataLoader workers grew steadily by over {format_size(size_bytes)} of their own memory.",
            evidence=["This is new memory, not copies of the parent's: each worker may fill a cache of its own."],
            fix="# Run once without workers, and oomwise will name the variable:\nDataLoader(dataset, num_workers=0)",
        )
