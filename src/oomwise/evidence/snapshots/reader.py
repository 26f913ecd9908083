"""Validates a snapshot's plain lists and dicts, and converts them to the classes in `schema`."""

import os
from collections import defaultdict
from typing import Any

from oomwise._base.devices import SIMULATED
from oomwise._base.errors import OomwiseError
from oomwise._base.gc_pause import gc_paused
from oomwise._base.sizes import GIB, MIB, format_size
from oomwise.evidence.snapshots import schema
from oomwise.evidence.snapshots.schema import DeviceSnapshot, LiveBlock, RecordedSettings, Segment, Snapshot, TraceEvent
from oomwise.evidence.snapshots.unpickle import HOW_TO_DUMP, NOT_A_SNAPSHOT, load_plain
from oomwise.evidence.sources import Source

LARGEST_SNAPSHOT_BYTES = 4 * GIB

_SMALLEST_ENTRY_BYTES = 8
_NUMBER_LIMIT = 2**64
_DIVISION_BUCKETS = 16
_ACTIONS = frozenset(
    (
        *(schema.ALLOC, schema.FREE_REQUESTED, schema.FREE_COMPLETED, schema.OOM),
        *(schema.SEGMENT_ALLOC, schema.SEGMENT_FREE, schema.SEGMENT_MAP, schema.SEGMENT_UNMAP),
    )
)
# Three times as fast as calling a named tuple's class.
_new_tuple = tuple.__new__


class _Malformed(Exception):
    """Its message completes "… is not a memory snapshot, since …"."""


def read_snapshot(source: Source) -> Snapshot:
    data = _read_bytes(source)
    with gc_paused():
        try:
            return _convert(load_plain(data, source.name), source.name, len(data))
        except _Malformed as error:
            raise OomwiseError(f"{source.name} {NOT_A_SNAPSHOT}, since {error}: {HOW_TO_DUMP}") from None


def _read_bytes(source: Source) -> bytes:
    chunks, size_bytes = [], 0
    stored_bytes = os.path.getsize(source.name) if os.path.isfile(source.name) else 0
    while max(size_bytes, stored_bytes) <= LARGEST_SNAPSHOT_BYTES:
        chunks.append(source.stream.read(16 * MIB))
        if not chunks[-1]:
            return b"".join(chunks)
        size_bytes += len(chunks[-1])
    raise OomwiseError(
        f"{source.name} is over the {format_size(LARGEST_SNAPSHOT_BYTES)} limit for a snapshot: "
        "record it again with _record_memory_history(max_entries=1_000_000, stacks='python')"
    )


def _convert(loaded: object, name: str, size_bytes: int) -> Snapshot:
    top: Any = {"segments": loaded} if type(loaded) is list and loaded else loaded  # torch.cuda.memory_snapshot()
    if type(top) is not dict or "segments" not in top:
        raise _Malformed("it has no list of segments")
    segments, traces = _dicts(top["segments"], "segments"), top.get("device_traces") or []
    if type(traces) is not list or not all(type(trace) is list for trace in traces):
        raise _Malformed("its traces are not lists")
    # A pickle can refer to one long list many times, and so expand to far more than its file's size.
    lists = [*traces, *(segment.get("blocks") for segment in segments)]
    if sum(len(entries) for entries in lists if type(entries) is list) > size_bytes / _SMALLEST_ENTRY_BYTES:
        raise _Malformed("it repeats its own entries")
    devices: defaultdict[int, DeviceSnapshot] = defaultdict(DeviceSnapshot)
    for segment in segments:
        _add_segment(devices[_number(segment, "device", 0)], segment)
    for index, trace in enumerate(traces):
        if events := _events(_dicts(trace, "events")):
            devices[index].events = events
    settings, annotations = _settings(top.get("allocator_settings")), top.get("external_annotations")
    return Snapshot(
        name, dict(sorted(devices.items())), settings, _step_ends_us(annotations), top.get(SIMULATED) is True
    )


def _dicts(entries: object, what: str) -> list[dict[Any, Any]]:
    if type(entries) is not list or not all(type(entry) is dict for entry in entries):
        raise _Malformed(f"its {what} are not a list of dicts")
    return entries


def _number(entry: dict[Any, Any], key: str, default: int | None = None) -> int:
    value = entry.get(key, default)
    if type(value) is not int or not 0 <= value < _NUMBER_LIMIT:
        raise _Malformed(f"an entry has no valid {key!r}")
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
        raise _Malformed("a segment is smaller than its blocks")


def _events(trace: list[dict[Any, Any]]) -> list[TraceEvent]:
    events = []
    for raw in trace:
        action = raw.get("action")
        if type(action) is not str or action not in _ACTIONS:
            continue
        address: Any = raw.get("device_free", 0) if action == schema.OOM else raw.get("addr")
        size, stream, time_us, pool = raw.get("size"), raw.get("stream", 0), raw.get("time_us"), raw.get("pool_id")
        are_numbers = type(address) is int and type(size) is int and type(stream) is int
        if not (are_numbers and 0 <= address | size | stream < _NUMBER_LIMIT):
            raise _Malformed("an event has no valid address, size or stream")
        time_us, pool = time_us if type(time_us) is int else None, _pool(pool) if pool else None
        events.append(_new_tuple(TraceEvent, (action, address, size, stream, raw.get("frames"), time_us, pool)))
    return events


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
