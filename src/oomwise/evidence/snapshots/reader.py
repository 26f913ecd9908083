"""Validates a snapshot's plain lists and dicts, and converts them to the classes in `schema`."""

import contextlib
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

from oomwise._base.devices import SIMULATED
from oomwise._base.errors import OomwiseError
from oomwise._base.gc_pause import gc_paused
from oomwise._base.sizes import GIB, MIB, format_size
from oomwise.evidence.snapshots import schema
from oomwise.evidence.snapshots.opcodes import HOW_TO_DUMP, NOT_A_SNAPSHOT
from oomwise.evidence.snapshots.schema import DeviceSnapshot, LiveBlock, RecordedSettings, Segment, Snapshot, Trace
from oomwise.evidence.snapshots.unpickle import Malformed, load_plain
from oomwise.evidence.sources import Source

LARGEST_SNAPSHOT_BYTES = 4 * GIB

_SMALLEST_ENTRY_BYTES = 8
_NUMBER_LIMIT = 2**64
_DIVISION_BUCKETS = 16
# Each action maps to the one copy of its name, which compares fastest.
_ACTIONS = {action: action for action in schema.BLOCK_ACTIONS | schema.RARE_ACTIONS}
_FREES = frozenset((schema.FREE_REQUESTED, schema.FREE_COMPLETED))


def read_snapshot(source: Source) -> Snapshot:
    sizes_read: list[int] = []
    with gc_paused():
        try:
            loaded = load_plain(_read_chunks(source, sizes_read), source.name, _pack_if_events)
            return _convert(loaded, source.name, sum(sizes_read))
        except Malformed as error:
            raise OomwiseError(f"{source.name} {NOT_A_SNAPSHOT}, since {error}: {HOW_TO_DUMP}") from None


def _read_chunks(source: Source, sizes_read: list[int]) -> Iterator[bytes]:
    stored_bytes = os.path.getsize(source.name) if os.path.isfile(source.name) else 0
    while max(sum(sizes_read), stored_bytes) <= LARGEST_SNAPSHOT_BYTES:
        if not (chunk := source.stream.read(MIB)):
            return
        sizes_read.append(len(chunk))
        yield chunk
    raise OomwiseError(
        f"{source.name} is over the {format_size(LARGEST_SNAPSHOT_BYTES)} limit for a snapshot: "
        "record it again with _record_memory_history(max_entries=1_000_000, stacks='python')"
    )


def _convert(loaded: object, name: str, size_bytes: int) -> Snapshot:
    top: Any = {"segments": loaded} if type(loaded) is list and loaded else loaded  # torch.cuda.memory_snapshot()
    if type(top) is not dict or "segments" not in top:
        raise Malformed("it has no list of segments")
    segments, traces = _dicts(top["segments"], "segments"), top.get("device_traces") or []
    if type(traces) is not list or not all(type(trace) is list for trace in traces):
        raise Malformed("its traces are not lists")
    traces = list(map(_pack, traces))
    # A pickle can refer to one long list many times, and so expand to far more than its file's size.
    lists: list[Any] = [*traces, *(segment.get("blocks") for segment in segments)]
    if sum(len(entries) for entries in lists if type(entries) in (list, Trace)) > size_bytes / _SMALLEST_ENTRY_BYTES:
        raise Malformed("it repeats its own entries")
    devices: defaultdict[int, DeviceSnapshot] = defaultdict(DeviceSnapshot)
    for segment in segments:
        _add_segment(devices[_number(segment, "device", 0)], segment)
    for index, trace in enumerate(traces):
        if trace:
            devices[index].events = trace
    settings, annotations = _settings(top.get("allocator_settings")), top.get("external_annotations")
    return Snapshot(
        name, dict(sorted(devices.items())), settings, _step_ends_us(annotations), top.get(SIMULATED) is True
    )


def _dicts(entries: object, what: str) -> list[dict[Any, Any]]:
    if type(entries) is not list or not all(type(entry) is dict for entry in entries):
        raise Malformed(f"its {what} are not a list of dicts")
    return entries


def _number(entry: dict[Any, Any], key: str, default: int | None = None) -> int:
    value = entry.get(key, default)
    if type(value) is not int or not 0 <= value < _NUMBER_LIMIT:
        raise Malformed(f"an entry has no valid {key!r}")
    return value


def _pool(value: Any) -> schema.PoolId | None:
    is_pair = type(value) in (tuple, list) and len(value) == 2 and type(value[0]) is type(value[1]) is int
    return (value[0], value[1]) if is_pair else None


def _add_segment(device: DeviceSnapshot, raw: dict[Any, Any]) -> None:
    address, size = _number(raw, "address"), _number(raw, "total_size")
    pool = _pool(raw.get("segment_pool_id")) or schema.DEFAULT_POOL
    is_small, is_expandable = raw.get("segment_type") == "small", raw.get("is_expandable") is True
    device.segments.append(Segment(address, size, _number(raw, "stream", 0), is_small, is_expandable, pool))
    for block in _dicts(raw.get("blocks"), "blocks"):
        block_size, state = _number(block, "size"), block.get("state")
        if state != "inactive":
            latest = (_dicts(block.get("history") or [], "histories") or [block])[0]  # the layout before PyTorch 2.1
            requested = _number(block, "requested_size", latest.get("real_size", block_size)) or block_size
            is_pending = state != "active_allocated"
            device.blocks.append(LiveBlock(address, block_size, requested, is_pending, latest.get("frames")))
        address += block_size
    if address > device.segments[-1].address + size:
        raise Malformed("a segment is smaller than its blocks")


def _pack_if_events(entries: Any) -> None:
    if type(entries) is list and entries and type(entries[-1]) is dict and "action" in entries[-1]:
        _pack(entries)


def _pack(entries: list[Any]) -> Trace:
    """Moves a list's events into a `Trace`, which becomes its only entry. As dicts they take ten times the memory."""
    trace: Trace = entries.pop(0) if entries and type(entries[0]) is Trace else Trace()
    try:
        _add_events(trace, entries)
    except (TypeError, OverflowError):
        _dicts(entries, "events")
        raise Malformed("an event has no valid action, address, size or stream") from None
    for event in entries:
        event.clear()  # the loader holds on to every dict until it is done
    entries[:] = [trace]
    return trace


def _add_events(trace: Trace, events: list[dict[Any, Any]]) -> None:
    def column(key: str, default: int | None = None) -> list[Any]:
        try:
            return list(map(itemgetter(key), events))  # twice as fast
        except KeyError:
            return list(map(dict.get, events, repeat(key), repeat(default)))

    actions = list(map(_ACTIONS.get, column("action"), repeat("")))
    if not all(actions):
        events, actions = list(compress(events, actions)), list(filter(None, actions))
    for event in compress(events, map(schema.OOM.__eq__, actions)) if schema.OOM in set(actions) else ():
        event["addr"] = event.get("device_free", 0)
    pools = column("pool_id")
    if any(pools) and pools.count(schema.DEFAULT_POOL) < len(pools):
        for position, pool in enumerate(map(_pool, pools), len(trace)):
            if pool and pool != schema.DEFAULT_POOL:
                trace.private_pools[position] = pool
    trace.actions += actions
    trace.addresses += array("Q", column("addr"))
    trace.sizes += array("Q", column("size"))
    trace.streams += array("Q", column("stream", 0))
    first_copy = trace.stacks_by_frames.setdefault  # PyTorch makes a list for each event, but shares the frames
    trace.stacks += [
        None if action in _FREES or type(stack) is not list else first_copy(tuple(map(id, stack)), stack)
        for action, stack in zip(actions, column("frames"), strict=True)
    ]
    with contextlib.suppress(TypeError, OverflowError):
        trace.times_us += array("q", column("time_us"))


def _settings(raw: object) -> RecordedSettings | None:
    if type(raw) is not dict:
        return None
    conf = next((value for key, value in raw.items() if str(key).endswith("ALLOC_CONF") and type(value) is str), "")
    max_split, by_mib = raw.get("max_split_size"), raw.get("roundup_power2_divisions")
    divisions = (by_mib.get(str(1 << bucket)) if type(by_mib) is dict else 0 for bucket in range(_DIVISION_BUCKETS))
    return RecordedSettings(
        conf,
        max_split if type(max_split) is int and 0 < max_split < _NUMBER_LIMIT // 4 else None,
        tuple(count if type(count) is int and count > 0 and count.bit_count() == 1 else 0 for count in divisions),
        raw.get("expandable_segments") is True,
    )


def _step_ends_us(annotations: object) -> list[int]:
    """Returns the times at which optimizer steps ended. Snapshots have these annotations since PyTorch 2.5."""
    entries = (entry for entry in annotations if type(entry) is dict) if type(annotations) is list else ()
    fields = ((entry.get("name"), entry.get("stage"), entry.get("time_us")) for entry in entries)
    return sorted(
        time_us
        for name, stage, time_us in fields
        if type(name) is str and name.startswith("Optimizer.step#") and stage == "END" and type(time_us) is int
    )
