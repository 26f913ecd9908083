"""The answer of `oomwise replay`."""

from collections.abc import Iterator

from oomwise._base import progress
from oomwise._base.errors import OomwiseError
from oomwise._base.gc_pause import gc_paused
from oomwise._base.sizes import format_mib
from oomwise.allocator.history import BEFORE_TRACE
from oomwise.allocator.replay import Replayer, ReplayOutcome
from oomwise.allocator.settings import Settings
from oomwise.diagnose.findings import ReplayedDevice, ReplayedSettings, ReplayReport
from oomwise.diagnose.fixes import render
from oomwise.diagnose.remedies import set_allocator
from oomwise.diagnose.snapshots.device_trace import HOW_TO_TRACE, DeviceTrace, name_settings
from oomwise.diagnose.verdicts.snapshot import mark_if_simulated
from oomwise.evidence.snapshots.schema import Snapshot


def replay_snapshot(snapshot: Snapshot, capacity: int | None, settings: Settings | None) -> ReplayReport:
    """Replays the trace with `settings`. With none, it replays the recorded ones, and then the alternatives."""
    devices: dict[str, ReplayedDevice] = {}
    report, outcomes = ReplayReport(devices=devices), {}
    progress.note("replaying the trace")
    with gc_paused():
        for index, trace in _read_traces(snapshot).items():
            outcome = outcomes[index] = _replay(trace.replayer, capacity, settings)
            ranked = trace.rank_settings(capacity or trace.workload.capacity) if settings is None else []
            devices[str(index)] = {**_describe(outcome), "alternatives": list(map(_describe, ranked))}
            prefix = f"GPU {index}: " if len(snapshot.devices) > 1 else ""
            report.notes += [prefix + note for note in _describe_caveats(trace, outcome, ranked, snapshot)]
    index, worst = max(outcomes.items(), key=lambda entry: (not entry[1].fits, entry[1].peak_reserved))
    report.out_of_memory, report.figures = not worst.fits, worst.failure.to_dict() if worst.failure else None
    report.outcome = _describe_outcome(index, worst)
    mark_if_simulated(report, snapshot)
    return report


def _read_traces(snapshot: Snapshot) -> dict[int, DeviceTrace]:
    devices = {index: DeviceTrace(snapshot, index) for index in snapshot.devices}
    if not any(device.has_trace for device in devices.values()):
        is_broken = any(device.is_broken for device in devices.values())
        problem = "a trace that does not lead to its own dump" if is_broken else "no trace to replay"
        raise OomwiseError(f"{snapshot.name} has {problem}: {HOW_TO_TRACE}")
    return devices


def _replay(replayer: Replayer, capacity: int | None, settings: Settings | None) -> ReplayOutcome:
    recorded, limit = replayer.workload.history.settings, capacity or replayer.workload.capacity
    if capacity is None and settings in (None, recorded):
        return replayer.as_recorded
    if settings is not None and settings.fraction and capacity is None:
        raise OomwiseError("per_process_memory_fraction needs the device's size: add --capacity")
    return replayer.replay(settings or recorded, limit)


def _describe(outcome: ReplayOutcome) -> ReplayedSettings:
    return {
        "settings": str(outcome.settings),
        "capacity": outcome.capacity,
        "out_of_memory": not outcome.fits,
        "peak_allocated": outcome.peak_allocated,
        "peak_reserved": outcome.peak_reserved,
        "final_allocated": outcome.final_allocated if outcome.fits else None,
        "final_reserved": outcome.final_reserved if outcome.fits else None,
        "driver_calls": outcome.driver_calls,
        "retries": outcome.retries,
    }


def _describe_outcome(index: int, outcome: ReplayOutcome) -> str:
    settings, capacity = f"With {name_settings(outcome.settings)}", outcome.capacity
    if outcome.failure is None:
        room = f" of {format_mib(capacity)}" if capacity else ""
        peaks = f"{format_mib(outcome.peak_reserved)}{room} reserved for {format_mib(outcome.peak_allocated)}"
        return f"{settings}, GPU {index} peaks at {peaks} allocated."
    if outcome.failed_at is None or outcome.failed_at == BEFORE_TRACE:
        return f"{settings}, what was live on GPU {index} when the trace began needs over {format_mib(capacity or 0)}."
    failure = outcome.failure
    state = f"{format_mib(failure.allocated or 0)} allocated and {format_mib(failure.reserved or 0)} reserved"
    request = f"a request for {format_mib(failure.requested or 0)} fails on GPU {index}"
    return f"{settings}, {request} at event {outcome.failed_at + 1:,}, with {state} of {format_mib(capacity or 0)}."


def _describe_caveats(
    trace: DeviceTrace, outcome: ReplayOutcome, ranked: list[ReplayOutcome], snapshot: Snapshot
) -> Iterator[str]:
    workload, settings = trace.workload, outcome.settings
    if ranked and not outcome.fits and outcome.capacity:
        best, evidence = trace.search_settings(outcome.capacity, ranked)
        yield " ".join(evidence) + (
            "" if best is None else f" To use it: {render([set_allocator(best, is_windows=trace.is_windows)])}"
        )
    if (departed_at := trace.replayer.as_recorded.departed_at) is not None:
        why = "the snapshot does not record its settings" if snapshot.settings is None else "settings may have changed"
        if workload.history.settings.expandable and workload.capacity:
            why = "an expandable segment ends with the device, whose size is not recorded"
        yield f"These are estimates: the model departs from the trace at event {departed_at + 1:,}, and {why}."
    if outcome.capacity is None:
        yield "A snapshot does not record the device's size. `oomwise replay --capacity` tells what fits."
    elif outcome.capacity == workload.capacity:
        yield f"The capacity of {format_mib(outcome.capacity)} is what the allocator could have when it hit its limit."
    if workload.refusals and any(one.fits for one in (outcome, *ranked)):
        yield "The trace shows nothing of what the job would have asked for after its OOM."
    if any(one.is_repacked for one in (outcome, *ranked)):
        yield "The trace starts mid-run. Each alternative starts with the blocks that were live then, packed afresh."
    if settings.collection_threshold and not settings.fraction:
        yield "garbage_collection_threshold does nothing unless per_process_memory_fraction is below 1."
