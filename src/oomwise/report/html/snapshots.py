"""The pictures of a CUDA snapshot: its trace, its peak by line, its segments, and its replays."""

import contextlib
from collections.abc import Iterator

from oomwise._base.errors import OomwiseError
from oomwise._base.gc_pause import gc_paused
from oomwise._base.sizes import format_size
from oomwise._base.wording import count
from oomwise.allocator.history import BrokenTrace, History, SegmentLayout
from oomwise.diagnose.findings import Finding, SnapshotReport
from oomwise.diagnose.registry import cause_of
from oomwise.diagnose.snapshots.device_trace import HOW_TO_TRACE, DeviceTrace
from oomwise.diagnose.snapshots.origins import Origins
from oomwise.diagnose.verdicts.replay import replay_snapshot
from oomwise.evidence.snapshots.schema import OOM, Snapshot
from oomwise.report.html import pictures as p
from oomwise.report.html.splits import split_failure

_MOST_POINTS = 40_000
_NAMED_ORIGINS = 7
_MAP_ROWS = 16
# Of a row of the map: anything narrower would not get a pixel.
_THINNEST_SHARE = 1 / 1000


def draw_snapshot(snapshot: Snapshot, report: SnapshotReport) -> p.Pictures:
    pictures, origins = p.Pictures(splits=split_failure(report)), Origins()
    timeline, moments = p.TimelineChart("events", []), dict[int, p.Place]()
    with gc_paused():
        for index in snapshot.devices:
            device = DeviceTrace(snapshot, index, origins)
            history = device.history
            failures = list(history.events.find(OOM))
            moment, when = _moment(history, failures, device.has_trace)
            pictures.splits.append(_split(index, report))
            with contextlib.suppress(BrokenTrace):
                pictures.segment_maps.append(_map(f"GPU {index} {when}", history.layout_before(moment), origins))
            if device.has_trace:
                moments[index] = p.Place(p.TIMELINE, len(timeline.panels), moment)
                _add_trace(timeline, index, history, failures, device.step_ends)
    if timeline.panels:
        pictures.timeline = timeline
        pictures.tables += _replays(snapshot)
    else:
        pictures.absent[p.TIMELINE] = f"The snapshot has no trace. For one, {HOW_TO_TRACE}."
    for number, finding in enumerate(report.findings, 1):
        pictures.places[number] = _place(finding, moments, pictures)
    return pictures


def _moment(history: History, failures: list[int], has_trace: bool) -> tuple[int, str]:
    if failures:
        return failures[-1], "when the request failed"
    if has_trace:
        return history.allocated.index(max(history.allocated)), "at its peak"
    return len(history.events), "at the dump"


def _place(finding: Finding, moments: dict[int, p.Place], pictures: p.Pictures) -> p.Place:
    own = (place for index, place in moments.items() if index == finding._gpu)
    place = next(own, next(iter(moments.values()), p.Place(p.SPLIT)))
    is_on_the_map = cause_of(finding).shown_at == "segments" and pictures.segment_maps
    return place._replace(section=p.SEGMENTS) if is_on_the_map else place


def _add_trace(timeline: p.TimelineChart, index: int, history: History, failures: list[int], ends: list[int]) -> None:
    lines = [
        p.ChartLine("allocated", _envelope(history.allocated)),
        p.ChartLine("reserved", _envelope(history.reserved)),
    ]
    # A failed request notes the device's free bytes, which is all that a snapshot knows of its limit.
    limit = history.reserved[failures[-1]] + history.events[failures[-1]].address if failures else None
    timeline.panels.append(p.Panel(f"GPU {index}", lines, limit))
    for position in failures:
        timeline.marks.append(
            p.TimelineMark("out of memory", position, f"{format_size(history.events[position].size)} refused")
        )
    timeline.steps = timeline.steps or [(end, number) for number, end in enumerate(ends, 1)]


def _envelope(levels: list[int]) -> list[p.Point]:
    """Keeps the lowest and highest of each stretch, so that no spike is lost."""
    width, kept = max(1, 2 * len(levels) // _MOST_POINTS), {0, len(levels) - 1}
    for start in range(0, len(levels), width):
        stretch = levels[start : start + width]
        kept |= {start + stretch.index(min(stretch)), start + stretch.index(max(stretch))}
    return [(position, levels[position]) for position in sorted(kept)]


def _split(index: int, report: SnapshotReport) -> p.MemorySplit:
    device = report.devices[str(index)]
    total_bytes = device["peak_allocated"] or device["final_allocated"]
    parts = []
    for line in device["lines"][:_NAMED_ORIGINS]:
        numbers = (at for at, one in enumerate(report.findings, 1) if one.location and one.location == line["location"])
        parts.append(p.Part(line["label"], line["bytes"], findings=tuple(numbers)))
    if rest_bytes := total_bytes - sum(part.bytes for part in parts):
        parts.append(p.Part("other lines", rest_bytes, is_unused=True))
    when = "at the dump" if device["peak_allocated"] is None else "at its peak"
    return p.MemorySplit(f"GPU {index} {when}: {format_size(total_bytes)}, by the line that allocated it", parts)


def _map(title: str, layout: SegmentLayout, origins: Origins) -> p.SegmentMap:
    named = [share.origin for share in origins.shares(one for _, blocks in layout for one in blocks)][:_NAMED_ORIGINS]
    numbers = {origin: number for number, origin in enumerate(named)}
    sizes = [segment.size for segment, _ in layout]
    row_bytes = max([1, sum(sizes) // _MAP_ROWS, *sizes])
    least_bytes, segments = row_bytes * _THINNEST_SHARE, []
    for segment, allocations in sorted(layout, key=lambda entry: -entry[0].size):
        if segment.size >= 4 * least_bytes:
            blocks = (
                p.MapBlock(one.address - segment.address, one.size, numbers.get(origins.of(one), len(named)))
                for one in allocations
            )
            segments.append(p.MapSegment(segment.size, list(_joined(blocks, least_bytes))))
    unused_bytes = sum(sizes) - sum(one.size for _, blocks in layout for one in blocks)
    caption = (
        f"{count(len(layout), 'segment')} with {format_size(sum(sizes))}, of which {format_size(unused_bytes)} is "
    )
    caption += (
        "free. A request needs one free stretch, and a segment goes back to the driver only when all of it is free."
    )
    caption += f" {len(layout) - len(segments):,} are too small to draw." if len(segments) < len(layout) else ""
    return p.SegmentMap(title, segments, [*map(str, named), "other lines"], row_bytes, caption)


def _joined(blocks: Iterator[p.MapBlock], least_bytes: float) -> Iterator[p.MapBlock]:
    """Joins blocks that are too thin to tell apart."""
    run: p.MapBlock | None = None
    for block in blocks:
        is_beside = run is not None and block.offset - run.offset - run.bytes < least_bytes
        if run is not None and is_beside and block.bytes < least_bytes and run.bytes < 2 * least_bytes:
            run = run._replace(bytes=block.offset + block.bytes - run.offset)
            continue
        yield from [run] if run else []
        run = block
    yield from [run] if run else []


def _replays(snapshot: Snapshot) -> Iterator[p.Table]:
    try:
        replayed = replay_snapshot(snapshot, None, None)
    except (OomwiseError, BrokenTrace):
        return
    for index, device in replayed.devices.items():
        outcomes = [device, *device["alternatives"]]
        scale = max(outcome["peak_reserved"] for outcome in outcomes)
        rows: list[list[str | p.SizeCell]] = [
            [
                ("as recorded: " if outcome is device else "") + (outcome["settings"] or "defaults"),
                "no" if outcome["out_of_memory"] else "yes" if outcome["capacity"] else "?",
                p.SizeCell(outcome["peak_reserved"], scale),
                f"{outcome['driver_calls']:,}",
                f"{outcome['retries']:,}",
            ]
            for outcome in outcomes
        ]
        headings = ["Settings", "Fits", "Peak reserved", "Driver calls", "Retries"]
        title = f"GPU {index}, replayed under other allocator settings"
        yield p.Table(f"replay-{index}", title, headings, rows, " ".join(replayed.notes))
