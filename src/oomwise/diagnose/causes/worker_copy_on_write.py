"""DataLoader workers each end up with a private copy of a dataset made of Python objects."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.devices import HOST
from oomwise._base.sizes import MIB, format_size
from oomwise._base.wording import count
from oomwise.diagnose import policy
from oomwise.diagnose.cause import Cause, Hint, Reason
from oomwise.diagnose.edits import site_of
from oomwise.diagnose.findings import Result
from oomwise.diagnose.fixes import Advice, Edit, Flag
from oomwise.diagnose.recording.holder_paths import expression_of
from oomwise.source.rewrites import holders

if TYPE_CHECKING:
    from oomwise.diagnose.logs.failure_context import FailureContext
    from oomwise.diagnose.recording.growth import Growth
    from oomwise.diagnose.recording.process_view import ProcessView, WorkerPool
    from oomwise.evidence.records import ProcessMemory, Workers

# A forked interpreter copies about this much of itself, whatever the dataset, so that much proves nothing.
_INTERPRETER_COPY_BYTES = 8 * MIB
_SHARE = "{0} = oomwise.share({0})"
_PROTECT = Flag("Or, with no edit", "oomwise run", "--protect", changes_results=False)


def _from_recording(view: ProcessView, growths: list[Growth]) -> Iterator[Result]:
    for pool in view.worker_pools:
        dataset_bytes = sum(holder.python_bytes for holder in pool.starts[0].holders)
        if dataset_bytes >= policy.SMALLEST_NOTE_BYTES and pool.samples:
            yield _explain(view, pool, dataset_bytes)


def _explain(view: ProcessView, pool: WorkerPool, dataset_bytes: int) -> Result:
    first, start_of = pool.starts[0], {pid: start for start in pool.starts for pid in start.pids}
    size_bytes = max(
        sum(min(dataset_bytes, _copied_bytes(one, start_of[one.pid])) for one in sample) for sample in pool.samples
    )
    holder, workers = first.holders[0], len(first.pids)
    ceiling = f"{count(workers, 'worker')} can copy up to {format_size(workers * dataset_bytes)}"
    if not view.matters(HOST, size_bytes - workers * _INTERPRETER_COPY_BYTES):
        return f"`{holder.path}` is {format_size(dataset_bytes)} of Python objects, of which {ceiling} in a long epoch."
    how = "Reading an object changes its reference count, so the worker copies its page."
    if not first.forked:
        how = "Each spawned worker gets a pickled copy of its own."
    elif len(pool.starts) > 1:
        how += f" Memory fell at each of the {len(pool.starts)} starts of the workers, in a saw-tooth."
    else:
        how += " Memory falls only when the workers restart, in a saw-tooth."
    share = Edit(
        "Once it is built, put it in one buffer that the workers share",
        _SHARE.format(expression_of(holder.path)),
        rewrite=partial(holders.add_once_built, site_of(holder), _SHARE),
        changes_results=False,
    )
    return CAUSE.finding(
        "host",
        f"DataLoader workers made {format_size(size_bytes)} of private copies of `{holder.path}`.",
        [share, _PROTECT] if holder.type == "list" else [share],
        bytes=size_bytes,
        holder=holder.path,
        location=holder.site.location if holder.site else first.location,
        step=first.step or None,
        evidence=[f"The dataset is {format_size(dataset_bytes)} of Python objects; {ceiling}.", how],
    )


def _copied_bytes(worker: ProcessMemory, start: Workers) -> int:
    """Returns the private memory that is not the worker's own growth, and so was once shared with its parent."""
    if not start.forked:
        return worker.resident if worker.private is None else worker.private
    own_bytes = max(0, worker.resident - (start.inherited or worker.resident))
    return max(0, (worker.private or 0) - own_bytes)


def _from_log(context: FailureContext, reason: Reason) -> Hint | None:
    if not (reason.suspects_the_job and context.failed_late_in_training and context.killed_a_worker):
        return None
    return Hint(
        f"Memory sufficed until {context.reached}, so the workers may have been slowly copying the dataset.",
        [Advice("Keep its records in one buffer", "records = oomwise.share(records)", changes_results=False)],
    )


CAUSE = Cause(
    name="worker-copy-on-write",
    precedence=100,
    shown_at="all-processes",
    from_recording=_from_recording,
    from_log=_from_log,
)
