"""Memory split into parts: a peak by role and holder, and a device at a failed request."""

from collections.abc import Iterator

from oomwise._base.sizes import format_size
from oomwise._base.wording import name_device
from oomwise.diagnose.findings import Report
from oomwise.diagnose.profiles import Profile
from oomwise.diagnose.recording.attempts import Attempt
from oomwise.diagnose.recording.holder_paths import is_part_of
from oomwise.report.bar import is_free, split_device
from oomwise.report.html.pictures import MemorySplit, Part, SizeCell, Table

_ON_A_DEVICE = "temporaries, and activations beyond the first step's"
_MOST_HOLDERS, _MOST_ITEMS = 10, 20
_SMALLEST_SHARE = 0.001


def split_failure(report: Report) -> list[MemorySplit]:
    figures = report.figures or {}
    capacity, requested = figures.get("capacity"), figures.get("requested")
    sizes = split_device(figures, capacity) if capacity else {}
    if not sizes or (report.findings and report.findings[0].where in ("host", "shm")):
        return []
    parts = [Part(part.name, size_bytes, is_unused=is_free(part)) for part, size_bytes in sizes.items()]
    caption = f"The request that failed was for {format_size(requested)}." if requested else ""
    return [MemorySplit(f"The device's {format_size(capacity or 0)} when the request failed", parts, caption=caption)]


def split_peak(profile: Profile, report: Report) -> MemorySplit:
    peak_bytes, least_bytes = profile.peak or 0, _SMALLEST_SHARE * (profile.peak or 0)
    parts = [
        Part("held by other variables" if role == "other" else role, size_bytes)
        for role, size_bytes in profile.roles.items()
        if size_bytes >= least_bytes
    ]
    rest_bytes = peak_bytes - sum(part.bytes for part in parts)
    if rest_bytes > 0:
        rest = "Python, libraries, temporaries and freed heap" if profile.where == "host" else _ON_A_DEVICE
        parts.append(Part(f"the rest: {rest}" if profile.is_searched else "not searched", rest_bytes, is_unused=True))
    holders = [
        Part(path, size_bytes, findings=_findings_naming(path, profile.where, report))
        for path, size_bytes in list(profile.holders.items())[:_MOST_HOLDERS]
    ]
    captions = ["Each part is at its largest, so together they pass the peak."] if rest_bytes < 0 else []
    captions += [f"{format_size(profile.pinned)} of all this is pinned."] if profile.pinned else []
    return MemorySplit(f"{profile.label}: {format_size(peak_bytes)}", parts, holders, " ".join(captions))


def tabulate_peaks(attempts: list[Attempt]) -> Iterator[Table]:
    """Yields the anatomy of the first suspect, by holder and by module."""
    for view in attempts[-1].views[:1] if attempts else ():
        for peak in filter(None, map(view.peak_view, view.devices)):
            items = [item for item in peak.items()[:_MOST_ITEMS] if item[1] >= _SMALLEST_SHARE * peak.total_bytes]
            rows: list[list[str | SizeCell]] = [
                [label.replace("`", ""), SizeCell(size_bytes, items[0][1])] for label, size_bytes in items
            ]
            if rows:
                title = f"{name_device(peak.device)}: what was in memory {peak.moment}"
                yield Table(f"anatomy-{peak.device.replace(':', '-')}", title, ["Part", "Size"], rows, "")


def _findings_naming(path: str, where: str, report: Report) -> tuple[int, ...]:
    return tuple(
        number
        for number, one in enumerate(report.findings, 1)
        if one.where == where and one.holder and (one.holder == path or is_part_of(one.holder, path))
    )
