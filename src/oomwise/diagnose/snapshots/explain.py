"""The verdict on a snapshot, device by device."""

from collections.abc import Iterator
from typing import Any

from oomwise._base.gc_pause import gc_paused
from oomwise._base.sizes import MIB, format_size
from oomwise._base.wording import count
from oomwise.allocator.history import BrokenTrace, History
from oomwise.allocator.replay import Replayer
from oomwise.allocator.workload import Workload
from oomwise.diagnose.allocation import FRAGMENTED_SHARE
from oomwise.diagnose.findings import Finding, Report, Result
from oomwise.diagnose.snapshots import exhaustion
from oomwise.diagnose.snapshots.devices import HOW_TO_TRACE, DeviceHistory, mark_if_simulated, read_history
from oomwise.diagnose.snapshots.origins import Origins
from oomwise.diagnose.snapshots.steps import diagnose_growth, step_ends
from oomwise.diagnose.snapshots.stranded import find_stranded, private_free_bytes
from oomwise.evidence.snapshots.schema import ALLOC, Snapshot

_LINES_KEPT = 20
_REMARKABLE_BYTES = 64 * MIB


def explain_snapshot(snapshot: Snapshot) -> Report:
    report, origins = Report(), Origins()
    with gc_paused():
        devices = {index: read_history(snapshot, index) for index in snapshot.devices}
        for index, device in devices.items():
            workload, ends = Workload(device.history), step_ends(device.history, snapshot.step_ends_us)
            report.devices[str(index)] = _describe_device(device, ends, origins)
            results = list(_diagnose_device(device, workload, ends, origins))
            prefix = f"GPU {index}: " if len(devices) > 1 else ""
            report.notes += [prefix + result for result in results if isinstance(result, str)]
            findings = [result for result in results if isinstance(result, Finding)]
            for finding in findings:
                finding.summary = prefix + finding.summary
            if workload.refusals and not report.out_of_memory:
                report.out_of_memory, report.findings = True, findings + report.findings
                report.figures = exhaustion.figures_at(workload, workload.refusals[-1]).to_dict()
            else:
                report.findings += findings
    report.outcome = _describe_outcome(report.devices, sum(len(one.history.events) for one in devices.values()))
    if not any(device.has_trace or device.is_trace_broken for device in devices.values()):
        report.notes.append(f"It has no trace, so it shows no peak or growth. For one, {HOW_TO_TRACE}.")
    return mark_if_simulated(report, snapshot)


def _describe_outcome(devices: dict[str, dict[str, Any]], events: int) -> str:
    if not devices:
        return "The snapshot is empty: PyTorch held no device memory when it was taken."
    moment = "peak" if any(figures["peak_reserved"] for figures in devices.values()) else "final"
    index, fullest = max(devices.items(), key=lambda entry: entry[1][f"{moment}_reserved"] or 0)
    levels = f"{format_size(fullest[f'{moment}_allocated'])} allocated and "
    levels += f"{format_size(fullest[f'{moment}_reserved'])} reserved on GPU {index}"
    levels += f", the fullest of {len(devices)}." if len(devices) > 1 else "."
    return f"Peak in {count(events, 'event')}: {levels}" if moment == "peak" else f"At the dump: {levels}"


def _describe_device(device: DeviceHistory, ends: list[int], origins: Origins) -> dict[str, Any]:
    history = device.history
    moment = history.allocated.index(max(history.allocated)) if device.has_trace else len(history.events)
    return {
        "peak_allocated": history.allocated[moment] if device.has_trace else None,
        "peak_reserved": max(history.reserved) if device.has_trace else None,
        "final_allocated": history.allocated[-1],
        "final_reserved": history.reserved[-1],
        "allocated_after_steps": [history.allocated[end] for end in ends] or None,
        "lines": [
            {
                "location": origin.location,
                "detail": origin.detail,
                "label": str(origin),
                "bytes": size,
                "blocks": blocks,
            }
            for origin, size, blocks in origins.shares(history.live_before(moment))[:_LINES_KEPT]
        ],
    }


def _diagnose_device(device: DeviceHistory, workload: Workload, ends: list[int], origins: Origins) -> Iterator[Result]:
    history, replayer = device.history, Replayer(workload)
    if device.is_trace_broken:
        yield "The trace does not lead to the state in the dump, so it was left out."
    growth = list(diagnose_growth(history, ends, origins))
    try:
        if workload.refusals:
            at_limit: Result | None = exhaustion.diagnose_refusal(replayer, origins)
        else:
            at_limit = exhaustion.diagnose_retries(replayer, origins)
    except BrokenTrace:
        at_limit = _unexplained_refusal() if workload.refusals else None
    if isinstance(at_limit, Finding) and at_limit.cause == "device-full":  # a leak is why it filled
        leaks = [one for one in growth if isinstance(one, Finding) and _matters(one, workload.capacity)]
        yield from leaks
        growth = [one for one in growth if one not in leaks]
    yield from filter(None, [at_limit])
    yield from growth
    if workload.refusals and any(event.action == ALLOC for event in history.events[workload.refusals[-1].position :]):
        yield f"The job caught {count(len(workload.refusals), 'OOM')} and went on allocating."
    if not isinstance(at_limit, Finding):
        yield from _remark_on_unused(history, origins)


def _matters(leak: Finding, capacity: int | None) -> bool:
    return (leak.bytes or 0) >= FRAGMENTED_SHARE * (capacity or 0)


def _unexplained_refusal() -> Finding:
    summary = "A request failed, but the trace's blocks overlap, so it cannot tell why."
    return Finding(cause="undetermined", where="cuda", summary=summary, fix="oomwise run --trace train.py")


def _remark_on_unused(history: History, origins: Origins) -> Iterator[str]:
    """Away from the limit this is only a cache, and no problem."""
    least_bytes = max(_REMARKABLE_BYTES, FRAGMENTED_SHARE * history.reserved[-1])
    layout = history.last_layout
    pins = find_stranded(layout, origins)
    if (pinned_bytes := sum(pin.pinned_bytes for pin in pins)) >= least_bytes:
        most = " ".join(map(str, pins[:2]))
        yield f"At the dump, small blocks pin {format_size(pinned_bytes)}, which matters only near the limit. {most}"
    if (private_bytes := private_free_bytes(layout)) >= least_bytes:
        yield f"{format_size(private_bytes)} is free in private pools, which only CUDA graphs may use."
