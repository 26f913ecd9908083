"""The segments that a device had at any moment of its trace, found by undoing events from the dump backwards."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator

from oomwise.allocator.settings import SMALL_SEGMENT_BYTES
from oomwise.evidence.snapshots.schema import (
    DEFAULT_POOL,
    SEGMENT_ALLOC,
    SEGMENT_FREE,
    SEGMENT_MAP,
    SEGMENT_UNMAP,
    DeviceSnapshot,
    PoolId,
    Segment,
    TraceEvent,
)

# An address in an expandable segment, with whether its pool is small, and that pool's owner.
Landmark = tuple[int, bool, PoolId]


class BrokenTrace(Exception):
    """The events do not lead to the state in the dump."""


def segment_of(event: TraceEvent) -> Segment:
    is_small = event.size == SMALL_SEGMENT_BYTES
    return Segment(event.address, event.size, event.stream, is_small, False, event.pool or DEFAULT_POOL)


def ordinary_before(device: DeviceSnapshot, index: int) -> tuple[dict[int, Segment], dict[int, Segment]]:
    """Those that exist before event `index`, by address; and those made from then on, by their event."""
    segments = {segment.address: segment for segment in device.segments if not segment.is_expandable}
    made = {}
    for position in range(len(device.events) - 1, index - 1, -1):
        event = device.events[position]
        if event.action == SEGMENT_ALLOC:
            if event.address not in segments or segments[event.address].size != event.size:
                raise BrokenTrace
            made[position] = segments.pop(event.address)
        elif event.action == SEGMENT_FREE:
            if event.address in segments:
                raise BrokenTrace
            segments[event.address] = segment_of(event)
    return segments, made


def mapped_before(device: DeviceSnapshot, index: int, landmarks: Iterable[Landmark]) -> Iterator[Segment]:
    """Each run of mapped pages. Mapping and unmapping both flip the borders of their span, so order is no matter."""
    final = [segment for segment in device.segments if segment.is_expandable]
    changes = (event for event in device.events[index:] if event.action in (SEGMENT_MAP, SEGMENT_UNMAP))
    borders: defaultdict[int, set[int]] = defaultdict(set)
    spans: list[Segment | TraceEvent] = [*final, *changes]
    for span in spans:
        borders[span.stream] ^= {span.address} ^ {span.address + span.size}
    known = sorted({*landmarks, *((segment.address, segment.is_small, segment.pool) for segment in final)})
    for stream, points in borders.items():
        ordered = sorted(points)
        for start, end in zip(ordered[::2], ordered[1::2], strict=True):
            position = bisect_left(known, (start,))
            nearby = known[max(0, position - 1) : position + 1] or [(start, False, DEFAULT_POOL)]
            _, is_small, pool = min(nearby, key=lambda mark: max(start - mark[0], mark[0] - end + 1, 0))
            yield Segment(start, end - start, stream, is_small, True, pool)
