"""What a trace says happened: the life and true size of each block, and the device's levels after each event."""

import itertools
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass

from oomwise.allocator.segments import BrokenTrace, mapped_before, ordinary_before
from oomwise.allocator.settings import LARGEST_SMALL_BYTES, Settings, settings_in_force
from oomwise.evidence.snapshots import schema
from oomwise.evidence.snapshots.schema import DeviceSnapshot, PoolId, RawStack, RecordedSettings, Segment

BEFORE_TRACE = -1

_BLOCK_ACTIONS = frozenset((schema.ALLOC, schema.FREE_REQUESTED, schema.FREE_COMPLETED))
_RESERVED_SIGNS = {schema.SEGMENT_ALLOC: 1, schema.SEGMENT_MAP: 1, schema.SEGMENT_FREE: -1, schema.SEGMENT_UNMAP: -1}


@dataclass(slots=True, eq=False)
class Allocation:
    """`born`, `freed` and `reusable` are positions in the trace. One past its end means never."""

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
    """`allocated[i]` and `reserved[i]` are the levels before event `i`; their last entries are those at the dump."""

    def __init__(self, device: DeviceSnapshot, recorded: RecordedSettings | None) -> None:
        self.device, self.events = device, device.events
        self.settings = settings_in_force(recorded, _is_expandable(device, recorded))
        self.by_event: list[Allocation | None] = [None] * len(self.events)
        self.allocations = self._pair_events()
        _Sizer(self).run()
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
        """Each segment with the blocks that are not free in it, all in address order."""
        marks = ((one.address, one.is_small, one.pool) for one in self.allocations if one.is_expandable)
        segments = sorted([*ordinary_before(self.device, index)[0].values(), *mapped_before(self.device, index, marks)])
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
    """Builds without support take the option and ignore it, so the segments have the last word."""
    has_any = any(segment.is_expandable for segment in device.segments)
    has_any = has_any or any(event.action == schema.SEGMENT_MAP for event in device.events)
    return has_any and (recorded is None or recorded.expandable)


class _Sizer:
    """Events give requested sizes. A large block also takes the rest of its gap, where that is too small to split."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._settings: Settings = history.settings
        self._segments, self._made = ordinary_before(history.device, 0)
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
