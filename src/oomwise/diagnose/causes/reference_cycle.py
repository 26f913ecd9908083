"""Dead objects that refer to each other keep their memory until Python's collector happens to run."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from oomwise._base.sizes import format_size
from oomwise.diagnose import policy
from oomwise.diagnose.cause import Cause
from oomwise.diagnose.findings import Result
from oomwise.diagnose.fixes import Edit
from oomwise.source.rewrites import graphs

if TYPE_CHECKING:
    from oomwise.diagnose.recording.growth import Growth
    from oomwise.diagnose.recording.process_view import ProcessView


def _from_recording(view: ProcessView, growths: list[Growth]) -> Iterator[Result]:
    for growth in growths:
        if growth.kind == "cycle":
            yield from _explain(view, growth)


def _explain(view: ProcessView, growth: Growth) -> Iterator[Result]:
    holder, last_seen = growth.holder, growth.last_seen
    # The floor's later rise is this holder's only as far as its earlier rise was.
    whole_rise, later_rise = growth.own_trend.rise(), growth.own_trend.rise(last_seen)
    share = min(1, growth.measured_bytes / max(1, whole_rise - later_rise))
    size_bytes = growth.measured_bytes + round(share * later_rise)
    summary = f"Dead objects in a reference cycle through `{holder.cycle}` held {format_size(size_bytes)}."
    if not view.matters(growth.device, size_bytes):
        if size_bytes >= policy.SMALLEST_NOTE_BYTES:
            yield summary
        return
    comment = f"Break the cycle at {holder.cycle} with a weakref, or collect after each step"
    yield CAUSE.finding(
        view.where(growth.device),
        summary,
        [
            Edit(
                comment,
                "gc.collect()",
                rewrite=partial(graphs.collect_after_each_step, growth.location),
                changes_results=False,
            )
        ],
        bytes=size_bytes,
        holder=holder.path,
        location=growth.location,
        step=growth.rises[0].after.step or None,
        evidence=[
            f"At {growth.unit} {last_seen:,}, only the cycle kept {format_size(holder.bytes[growth.device])} alive in "
            f"`{holder.path}`.",
            "Python starts a collection after a number of new objects, however many bytes they hold.",
        ],
    )


CAUSE = Cause(name="reference-cycle", precedence=50, shown_at="step", from_recording=_from_recording)
