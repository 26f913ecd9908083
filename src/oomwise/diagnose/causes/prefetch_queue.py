"""Batches that a DataLoader's workers have made ahead wait in shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.devices import HOST
from oomwise._base.sizes import format_size
from oomwise._base.wording import count
from oomwise.diagnose import policy
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Result
from oomwise.diagnose.fixes import Advice, Edit
from oomwise.source.rewrites import calls

if TYPE_CHECKING:
    from oomwise.diagnose.recording.growth import Growth
    from oomwise.diagnose.recording.process_view import ProcessView

_USUAL_PREFETCH_FACTOR = 2


def _from_recording(view: ProcessView, growths: list[Growth]) -> Iterator[Result]:
    starts = [pool.starts[0] for pool in view.worker_pools]
    fullest = max(view.samples, key=lambda sample: sample.total, default=None)
    if not starts or fullest is None or not (view.died_on(HOST) or view.is_near_limit(HOST)):
        return
    # What was shared before any worker started is a dataset's, and what a variable has kept is a leak.
    first_time = min(start.time for start in starts)
    before_bytes = max((one.shared_files or 0 for one in view.samples if one.time < first_time), default=0)
    kept_bytes = sum(one.total_bytes for one in growths if one.device == HOST and one.is_accumulating)
    queued_bytes = max(one.shared_files or 0 for one in view.samples) - before_bytes - kept_bytes
    lead = max(starts, key=lambda start: len(start.pids) * (start.prefetch_factor or 0))
    workers, factor = len(lead.pids), lead.prefetch_factor or _USUAL_PREFETCH_FACTOR
    fewer = (workers, _USUAL_PREFETCH_FACTOR) if factor > _USUAL_PREFETCH_FACTOR else (max(1, workers // 2), 1)
    size_bytes = round(queued_bytes * (1 - fewer[0] * fewer[1] / (workers * factor)))
    if (
        queued_bytes < policy.SMALLEST_SHARE_OF_ORDINARY_WASTE * fullest.total
        or size_bytes < policy.SMALLEST_FINDING_BYTES
    ):
        return
    values = {"num_workers": fewer[0]} if fewer[0] != workers else {}
    values["prefetch_factor"] = fewer[1]
    place, comment, reason = lead.location, "Make fewer batches ahead", "each worker has a seed of its own"
    advice: Advice = Edit(
        comment,
        ", ".join(f"{name}={value}" for name, value in values.items()),
        rewrite=partial(calls.set_loader_keywords, place, values),
        changes_results=fewer[0] != workers,
        reason=reason,
    )
    if (own := view.setup.settings) and view.setup.value("dataloader_num_workers"):
        own_values = {f"dataloader_{name}": value for name, value in values.items()}
        advice, place = view.setup.in_settings(comment, fewer[0] != workers, reason, **own_values), own.location
    yield CAUSE.finding(
        "host",
        f"Batches that wait in a DataLoader's prefetch queue take {format_size(queued_bytes)} of shared memory.",
        [advice],
        bytes=size_bytes,
        location=place,
        evidence=[
            f"{count(workers, 'worker')} with prefetch_factor={factor} make up to {workers * factor} batches ahead."
        ],
    )


CAUSE = Cause(name="prefetch-queue", precedence=101, shown_at="all-processes", from_recording=_from_recording)
