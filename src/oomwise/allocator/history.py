"""Reconstructs from a trace each block's lifetime and true size, and the device's memory after each event."""

import itertools
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from oomwise.allocator.settings import LARGEST_SMALL_BYTES, SMALL_SEGMENT_BYTES, Settings, settings_in_force
from oomwise.evidence.snapshots import schema
from oomwise.evidence.snapshots.schema import DeviceSnapshot, PoolId, RawStack, RecordedSettings, Segment, TraceEvent

BEFORE_TRACE = -1

_BLOCK_ACTIONS = frozenset((schema.ALLOC, schema.FREE_REQUESTED, schema.FREE_COMPLETED))
_RESERVED_SIGNS = {schema.SEGMENT_ALLOC: 1, schema.SEGMENT_MAP: 1, schema.SEGMENT_FREE: -1, schema.SEGMENT_UNMAP: -1}

# An address in an expandable segment, whether its pool is the small one, and that pool's id.
_KnownAddress = tuple[int, bool, PoolId]


class BrokenTrace(Exception):
    """The trace's events do not lead to the state in the dump."""


@dataclass(slots=True, eq=False)
class Allocation:
    """One block's lifetime. `born`, `freed` and `reusable` are positions in the trace; its length means never."""

    address: int
    requested: int
    size: int
    stream: int
    stack: RawStack
    born: int
    freed: int
    reusable: int
    pool: PoolId = schema.DEFAULT_POOL
    is_size_recorded: bool = False
    is_expandable: bool = False

    @property
    def is_small(self) -> bool:
        return self.size <= LARGEST_SMALL_BYTES


SegmentLayout = list[tuple[Segment, list[Allocation]]]


class History:
    """One device's past. `allocated[i]` and `reserved[i]` are the bytes before event `i`, and last at the dump."""

    def __init__(self, device: DeviceSnapshot, recorded: RecordedSettings | None) -> None:
        self.device, self.events = device, device.events
        self.settings = settings_in_force(recorded, _is_expandable(device, recorded))
        self.by_event: list[Allocation | None] = [None] * len(self.events)
        self.allocations = self._pair_events()
        _BlockSizer(self).run()
        self.allocated, self.reserved = self._allocated_levels(), self._reserved_levels()
        self.first_layout, self.last_layout = self.layout_before(0), self.layout_before(len(self.events))

    def _pair_events(self) -> list[Allocation]:
        end, allocations, block_bytes = len(self.events), [], self.settings.block_bytes
        live: dict[int, Allocation] = {}
        # `skip_actions` can leave either kind of free out of a trace.
        completes = any(event.action == schema.FREE_COMPLETED for event in self.events)
        completes = completes or any(block.is_pending for block in self.device.blocks)
        last_free = schema.FREE_COMPLETED if completes else schema.FREE_REQUESTED
        for position, (action, address, requested, stream, stack, _, pool) in enumerate(self.events):
            if action not in _BLOCK_ACTIONS:
                continue
            allocation = live.get(address)
            if allocation is None:
                born, stack = (position, stack) if action == schema.ALLOC else (BEFORE_TRACE, None)
                size = block_bytes(requested)
                allocation = live[address] = Allocation(address, requested, size, stream, stack, born, end, end)
                allocation.pool = pool or schema.DEFAULT_POOL
                allocations.append(allocation)
            elif action == schema.ALLOC:
                raise BrokenTrace
            self.by_event[position] = allocation
            if action != schema.ALLOC and allocation.freed == end:
                allocation.freed = position
            if action == last_free:
                live.pop(address).reusable = position
        for address, size, requested, is_pending, stack in self.device.blocks:
            allocation = live.pop(address, None)
            if allocation is None:
                freed = BEFORE_TRACE if is_pending else end
                allocation = Allocation(address, requested, size, 0, stack, BEFORE_TRACE, freed, end)
                allocations.append(allocation)
            allocation.size, allocation.is_size_recorded = size, True
        if live:
            raise BrokenTrace
        return allocations

    def _allocated_levels(self) -> list[int]:
        changes = [0] * (len(self.events) + 2)
        for allocation in self.allocations:
            changes[allocation.born + 1] += allocation.size
            changes[allocation.freed + 1] -= allocation.size
        return list(itertools.accumulate(changes[:-1]))

    def _reserved_levels(self) -> list[int]:
        changes = [_RESERVED_SIGNS.get(event.action, 0) * event.size for event in self.events]
        final = sum(segment.size for segment in self.device.segments)
        return list(itertools.accumulate(changes, initial=final - sum(changes)))

    def live_before(self, index: int) -> list[Allocation]:
        return [allocation for allocation in self.allocations if allocation.born < index <= allocation.freed]

    def layout_before(self, index: int) -> SegmentLayout:
        """Returns each segment before event `index` with its blocks in use, all in address order."""
        known = ((one.address, one.is_small, one.pool) for one in self.allocations if one.is_expandable)
        ordinary, _ = _ordinary_segments_before(self.device, index)
        segments = sorted([*ordinary.values(), *_mapped_runs_before(self.device, index, known)])
        if any(one.address + one.size > following.address for one, following in itertools.pairwise(segments)):
            raise BrokenTrace
        layout: SegmentLayout = [(segment, []) for segment in segments]
        starts, taken_until = [segment.address for segment in segments], 0
        held = (allocation for allocation in self.allocations if allocation.born < index <= allocation.reusable)
        for allocation in sorted(held, key=lambda one: one.address):
            position = bisect_right(starts, allocation.address) - 1
            if position < 0 or allocation.address < taken_until or not allocation.size:
                raise BrokenTrace
            segment, blocks = layout[position]
            if (taken_until := allocation.address + allocation.size) > segment.address + segment.size:
                raise BrokenTrace
            allocation.stream, allocation.pool = segment.stream, segment.pool
            blocks.append(allocation)
        return layout


def _is_expandable(device: DeviceSnapshot, recorded: RecordedSettings | None) -> bool:
    """Whether expandable segments were in use. Some builds accept the option and ignore it, so the segments decide."""
    has_any = any(segment.is_expandable for segment in device.segments)
    has_any = has_any or any(event.action == schema.SEGMENT_MAP for event in device.events)
    return has_any and (recorded is None or recorded.expandable)


def _ordinary_segments_before(device: DeviceSnapshot, index: int) -> tuple[dict[int, Segment], dict[int, Segment]]:
    """Returns the segments before event `index` by address, and those created later by their event's position."""
    segments = {segment.address: segment for segment in device.segments if not segment.is_expandable}
    made = {}
    for position in range(len(device.events) - 1, index - 1, -1):
        event = device.events[position]
        if event.action == schema.SEGMENT_ALLOC:
            if event.address not in segments or segments[event.address].size != event.size:
                raise BrokenTrace
            made[position] = segments.pop(event.address)
        elif event.action == schema.SEGMENT_FREE:
            if event.address in segments:
                raise BrokenTrace
            is_small, pool = event.size == SMALL_SEGMENT_BYTES, event.pool or schema.DEFAULT_POOL
            segments[event.address] = Segment(event.address, event.size, event.stream, is_small, False, pool)
    return segments, made


def _mapped_runs_before(device: DeviceSnapshot, index: int, addresses: Iterable[_KnownAddress]) -> Iterator[Segment]:
    """Yields each run of mapped pages. Mapping and unmapping both toggle a span's borders, so order is irrelevant."""
    final = [segment for segment in device.segments if segment.is_expandable]
    changes = (event for event in device.events[index:] if event.action in (schema.SEGMENT_MAP, schema.SEGMENT_UNMAP))
    borders: defaultdict[int, set[int]] = defaultdict(set)
    spans: list[Segment | TraceEvent] = [*final, *changes]
    for span in spans:
        borders[span.stream] ^= {span.address} ^ {span.address + span.size}
    known = sorted({*addresses, *((segment.address, segment.is_small, segment.pool) for segment in final)})
    for stream, points in borders.items():
        ordered = sorted(points)
        for start, end in zip(ordered[::2], ordered[1::2], strict=True):
            position = bisect_left(known, (start,))
            nearby = known[max(0, position - 1) : position + 1] or [(start, False, schema.DEFAULT_POOL)]
            _, is_small, pool = min(nearby, key=lambda mark: max(start - mark[0], mark[0] - end + 1, 0))
            yield Segment(start, end - start, stream, is_small, True, pool)


class _BlockSizer:
    """Works out true block sizes from requested ones. A large block includes any remainder too small to split off."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._settings: Settings = history.settings
        self._segments, self._made = _ordinary_segments_before(history.device, 0)
        self._starts = sorted(self._segments)
        self._neighbours: dict[int, list[int]] = {start: [] for start in self._starts}
        self._older: dict[int, Allocation] = {}
        self._private_runs = sorted(
            one for one in history.device.segments if one.is_expandable and one.pool != schema.DEFAULT_POOL
        )

    def run(self) -> None:
        older = [allocation for allocation in self._history.allocations if allocation.born == BEFORE_TRACE]
        for one in sorted(older, key=lambda one: -one.address):  # each needs its upper neighbour in place
            self._place(one)
            if not one.is_size_recorded:
                self._older[one.address] = one
        for position, (event, allocation) in enumerate(zip(self._history.events, self._history.by_event, strict=True)):
            if allocation is not None:
                if allocation.born == position:
                    self._place(allocation)
                elif allocation.reusable == position and allocation.size > LARGEST_SMALL_BYTES:
                    self._remove(allocation)
            elif event.action == schema.SEGMENT_ALLOC:
                self._segments[event.address], self._neighbours[event.address] = self._made[position], []
                insort(self._starts, event.address)
            elif event.action == schema.SEGMENT_FREE:
                del self._segments[event.address], self._starts[bisect_left(self._starts, event.address)]

    def _segment_at(self, address: int) -> Segment | None:
        position = bisect_right(self._starts, address)
        segment = self._segments[self._starts[position - 1]] if position else None
        return segment if segment is not None and address < segment.address + segment.size else None

    def _place(self, allocation: Allocation) -> None:
        address, segment = allocation.address, self._segment_at(allocation.address)
        if segment is None:
            allocation.is_expandable = True
            if position := bisect_left(self._private_runs, (address + 1,)):
                run = self._private_runs[position - 1]
                allocation.pool = run.pool if address < run.address + run.size else allocation.pool
            return
        allocation.pool = segment.pool
        if segment.is_small:
            return
        neighbours = self._neighbours[segment.address]
        position = bisect_left(neighbours, address)
        gap = (neighbours[position] if position < len(neighbours) else segment.address + segment.size) - address
        is_split = self._settings.expandable or self._settings.splits_large(allocation.size, gap - allocation.size)
        if not allocation.is_size_recorded and not is_split and gap > allocation.size:
            allocation.size = gap
        # No free block is this small, so the space belongs to the block before, which is older than the trace.
        before = self._older.get(neighbours[position - 1]) if position else None
        if before is not None and 0 < address - before.address - before.size <= LARGEST_SMALL_BYTES:
            before.size = address - before.address
        neighbours.insert(position, address)

    def _remove(self, allocation: Allocation) -> None:
        self._older.pop(allocation.address, None)
        if (segment := self._segment_at(allocation.address)) is not None:
            neighbours = self._neighbours[segment.address]
            position = bisect_left(neighbours, allocation.address)
            if neighbours[position : position + 1] != [allocation.address]:
                raise BrokenTrace
            del neighbours[position]
