"""A snapshot's contents, in one form for every version of PyTorch. Sizes are in bytes."""

import functools
import itertools
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

PoolId = tuple[int, int]
DEFAULT_POOL: PoolId = (0, 0)

ALLOC, FREE_REQUESTED, FREE_COMPLETED, OOM = "alloc", "free_requested", "free_completed", "oom"
SEGMENT_ALLOC, SEGMENT_FREE = "segment_alloc", "segment_free"
SEGMENT_MAP, SEGMENT_UNMAP = "segment_map", "segment_unmap"
BLOCK_ACTIONS = frozenset((ALLOC, FREE_REQUESTED, FREE_COMPLETED))
RARE_ACTIONS = frozenset((OOM, SEGMENT_ALLOC, SEGMENT_FREE, SEGMENT_MAP, SEGMENT_UNMAP))


class StackFrame(NamedTuple):
    filename: str
    line: int
    name: str


# Stacks are most of a snapshot and few are needed, so each stays unparsed until `read_stack` is called.
RawStack = object


def read_stack(raw: RawStack) -> list[StackFrame]:
    """Returns the stack's frames, innermost first."""
    entries = (entry for entry in raw if type(entry) is dict) if type(raw) is list else ()
    fields = ((entry.get("filename"), entry.get("line"), entry.get("name")) for entry in entries)
    return [
        StackFrame(filename, line, name)
        for filename, line, name in fields
        if type(filename) is str and type(line) is int and type(name) is str
    ]


class LiveBlock(NamedTuple):
    """A block in use at the dump. It `is_pending` if its tensor is gone but another stream still uses it."""

    address: int
    size: int
    requested: int
    is_pending: bool
    stack: RawStack


class Segment(NamedTuple):
    address: int
    size: int
    stream: int
    is_small: bool
    is_expandable: bool
    pool: PoolId


class TraceEvent(NamedTuple):
    """One event of the allocator's history. For an `oom`, `address` holds the device's free bytes instead."""

    action: str
    address: int
    size: int
    stream: int
    stack: RawStack
    pool: PoolId


class Trace:
    """A device's events, in one column for each field, since there can be millions.

    `times_us` is shorter than the rest if any event has no time. `private_pools` is by position. Equal stacks are one
    object, and frees have none.
    """

    def __init__(self) -> None:
        self.actions: list[str] = []
        self.addresses, self.sizes, self.streams, self.times_us = array("Q"), array("Q"), array("Q"), array("q")
        self.stacks: list[RawStack] = []
        self.private_pools: dict[int, PoolId] = {}
        self.stacks_by_frames: dict[tuple[int, ...], RawStack] = {}

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, position: int) -> TraceEvent:
        numbers = self.addresses[position], self.sizes[position], self.streams[position]
        pool = self.private_pools.get(position, DEFAULT_POOL)
        return TraceEvent(self.actions[position], *numbers, self.stacks[position], pool)

    def append(self, event: TraceEvent) -> None:
        if event.pool != DEFAULT_POOL:
            self.private_pools[len(self)] = event.pool
        self.actions.append(event.action)
        self.addresses.append(event.address)
        self.sizes.append(event.size)
        self.streams.append(event.stream)
        self.stacks.append(event.stack)

    def find(self, *actions: str) -> dict[int, TraceEvent]:
        """Returns the events with these of the `RARE_ACTIONS`, by position. The trace must be complete."""
        return {position: event for position, event in self._rare.items() if event.action in actions}

    @functools.cached_property
    def _rare(self) -> dict[int, TraceEvent]:
        positions = itertools.compress(itertools.count(), map(RARE_ACTIONS.__contains__, self.actions))
        return {position: self[position] for position in positions}


@dataclass
class DeviceSnapshot:
    """One device. `segments` and `blocks` are its state at the dump, and `events` led up to that."""

    segments: list[Segment] = field(default_factory=list)
    blocks: list[LiveBlock] = field(default_factory=list)
    events: Trace = field(default_factory=Trace)


class RecordedSettings(NamedTuple):
    """The allocator's settings. `conf` is the text that it was last given, and the rest are the values in force."""

    conf: str
    max_split_bytes: int | None
    divisions: tuple[int, ...]
    expandable: bool


@dataclass
class Snapshot:
    name: str
    devices: dict[int, DeviceSnapshot]
    settings: RecordedSettings | None
    step_ends_us: list[int]
    is_simulated: bool
