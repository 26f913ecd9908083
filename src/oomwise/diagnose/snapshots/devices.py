"""Reads each device's history out of a snapshot, and makes do with the dump where the trace is of no use."""

import dataclasses
from typing import NamedTuple

from oomwise._base.devices import SIMULATED
from oomwise._base.errors import OomwiseError
from oomwise.allocator.history import BrokenTrace, History
from oomwise.diagnose.findings import Report
from oomwise.evidence.snapshots.schema import ALLOC, OOM, Snapshot

HOW_TO_TRACE = "call torch.cuda.memory._record_memory_history() at the start of the run, or use `oomwise run --trace`"


class DeviceHistory(NamedTuple):
    history: History
    is_trace_broken: bool

    @property
    def has_trace(self) -> bool:
        """Recording only the state keeps one event, which says nothing about a peak."""
        events = self.history.events
        return len(events) > 1 and any(event.action in (ALLOC, OOM) for event in events)


def mark_if_simulated(report: Report, snapshot: Snapshot) -> Report:
    if snapshot.is_simulated:
        report.outcome += " The GPU was simulated."
        for finding in report.findings:
            finding.where = SIMULATED
        for device in report.devices.values():
            device[SIMULATED] = True
    return report


def read_history(snapshot: Snapshot, index: int) -> DeviceHistory:
    device = snapshot.devices[index]
    try:
        return DeviceHistory(History(device, snapshot.settings), False)
    except BrokenTrace:
        refusals = [event for event in device.events[-1:] if event.action == OOM]
    try:
        return DeviceHistory(History(dataclasses.replace(device, events=refusals), snapshot.settings), True)
    except BrokenTrace:
        raise OomwiseError(f"{snapshot.name} is damaged, since its segments overlap: dump it again") from None
