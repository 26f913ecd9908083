"""`reference-cycle`: dead objects keep their memory until Python's collector happens to run."""

from collections.abc import Iterator

from oomwise._base.sizes import MIB, format_size
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.recording.growth import Growth

_SMALLEST_REMARK_BYTES = 16 * MIB


def diagnose(growth: Growth) -> Iterator[Result]:
    subject, holder = growth.subject, growth.holder
    last = growth.rises[-1].after
    # The floor's later rise is this holder's only as far as its earlier rise was.
    whole_rise, later_rise = growth.own_trend.rise(), growth.own_trend.rise(growth.tick(last))
    share = min(1, growth.measured_bytes / max(1, whole_rise - later_rise))
    size_bytes = growth.measured_bytes + round(share * later_rise)
    summary = f"Dead objects in a reference cycle through `{holder.cycle}` held {format_size(size_bytes)}."
    if not subject.matters(growth.device, size_bytes):
        if size_bytes >= _SMALLEST_REMARK_BYTES:
            yield summary
        return
    yield Finding(
        cause="reference-cycle",
        where=subject.where(growth.device),
        bytes=size_bytes,
        holder=holder.path,
        location=growth.location,
        step=growth.rises[0].after.step or None,
        summary=summary,
        evidence=[
            f"At {growth.unit} {growth.tick(last):,}, nothing else referred to "
            f"{format_size(holder.bytes[growth.device])} in `{holder.path}`.",
            "Python collects cycles by a count of objects, however many bytes they hold.",
        ],
        fix=f"# Break the cycle at {holder.cycle} with a weakref, or collect after each step:\nimport gc; gc.collect()",
    )
