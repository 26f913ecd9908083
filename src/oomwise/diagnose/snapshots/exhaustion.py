"""A trace that ran into the device's limit: a refused request, or requests that fitted only at a second try."""

import contextlib
import dataclasses

from oomwise._base.errors import OomwiseError
from oomwise._base.gc_pause import gc_paused
from oomwise._base.sizes import GIB, MIB, format_size
from oomwise._base.wording import count
from oomwise.allocator.replay import Replayer
from oomwise.allocator.workload import RefusedRequest, Workload
from oomwise.diagnose.allocation import FRAGMENTED_SHARE, Reading, classify
from oomwise.diagnose.findings import Finding, Result
from oomwise.diagnose.snapshots.cures import Cure, find_cure
from oomwise.diagnose.snapshots.devices import read_history
from oomwise.diagnose.snapshots.origins import Origins, origin_of_stack
from oomwise.diagnose.snapshots.stranded import find_stranded, private_free_bytes
from oomwise.evidence.oom_figures import OomFigures
from oomwise.evidence.snapshots.schema import Snapshot

# With less than any card that people train on, the request is not what is wrong.
_SMALLEST_CARD_BYTES = 3 * GIB
# The driver can refuse a request that is a little below what it calls free.
_DRIVER_SLACK_BYTES = 64 * MIB
_LINES_SHOWN = 3


def figures_at(workload: Workload, refused: RefusedRequest) -> OomFigures:
    history = workload.history
    return OomFigures(
        requested=refused.requested,
        free=history.events[refused.position].address,
        allocated=history.allocated[refused.position],
        reserved=history.reserved[refused.position],
    )


def diagnose_refusal(replayer: Replayer, origins: Origins) -> Finding:
    workload, history = replayer.workload, replayer.workload.history
    refused, capacity = workload.refusals[-1], workload.capacity or 0
    origin = origin_of_stack(history.events[refused.position].stack)
    location = origin and origin.location
    cause, size_bytes, reason, fix = _read_figures(workload, refused, location)
    layout = history.layout_before(refused.position)
    evidence: list[str] = []
    if cause == "fragmentation":
        pins = find_stranded(layout, origins)[:_LINES_SHOWN]
        evidence += map(str, pins)
        location = pins[0].origin.location or location if pins else location
    elif cause != "oversized-request":
        shares = origins.shares(history.live_before(refused.position))[:_LINES_SHOWN]
        evidence += [f"{share.origin}: {format_size(share.bytes)} live." for share in shares]
    if private_bytes := private_free_bytes(layout):
        evidence.append(f"{format_size(private_bytes)} is free in private pools, which only CUDA graphs may use.")
    if cause in ("fragmentation", "device-full"):
        cure = find_cure(replayer, capacity)
        if cause == "fragmentation" or cure.is_found:
            evidence += cure.evidence
        fix = cure.fix if cause == "fragmentation" else fix
    if cause in ("device-full", "undetermined"):
        evidence.append(f"If the card has much more than {format_size(capacity)}, other processes held the rest.")
    return Finding(
        cause=cause,
        where="cuda",
        bytes=size_bytes,
        location=location,
        confidence="likely" if cause == "memory-cap" else "measured",
        summary=f"A request for {format_size(refused.requested)}{f' at {origin}' if origin else ''} failed: {reason}.",
        evidence=evidence,
        fix=fix,
    )


def replay_failure(snapshot: Snapshot, index: int) -> Cure | None:
    """What the snapshot that a recording saved at its OOM says about fragmentation."""
    with contextlib.suppress(OomwiseError, KeyError), gc_paused():
        device = read_history(snapshot, index)
        pins = list(map(str, find_stranded(device.history.last_layout, Origins())[:_LINES_SHOWN]))
        workload = Workload(device.history)
        if device.has_trace and workload.refusals and workload.capacity:
            cure = find_cure(Replayer(workload), workload.capacity)
            return cure._replace(evidence=pins + cure.evidence)
        return Cure(False, [*pins, "With `oomwise run --trace`, replay would show which setting works."], "")
    return None


def _read_figures(workload: Workload, refused: RefusedRequest, location: str | None) -> Reading:
    """A snapshot has no device size. What the process held and what was free is all that it could have had."""
    figures, settings = figures_at(workload, refused), workload.history.settings
    free, reserved = figures.free or 0, figures.reserved or 0
    if free >= settings.segment_bytes(refused.requested) + _DRIVER_SLACK_BYTES:
        reason = f"the device had {format_size(free)} free, so a cap held this process to about {format_size(reserved)}"
        return Reading("memory-cap", free, reason, "torch.cuda.set_per_process_memory_fraction(1.0)")
    room = reserved + free
    reading = classify("cuda", dataclasses.replace(figures, capacity=room), location or "the failing line")
    if reading.cause == "device-full":
        live = format_size(figures.allocated or 0)
        return reading._replace(reason=f"tensors fill {live} of the {format_size(room)} that this process could have")
    if reading.cause in ("oversized-request", "undetermined") and room < _SMALLEST_CARD_BYTES:
        reason = f"this process could have only {format_size(room)} of the device"
        return Reading("undetermined", None, reason, "# See who else uses the device:\nnvidia-smi")
    return reading


def diagnose_retries(replayer: Replayer, origins: Origins) -> Result | None:
    workload, history = replayer.workload, replayer.workload.history
    forced = [release for release in workload.releases if release.is_forced]
    if not forced or workload.capacity is None:
        return None
    summary = f"The allocator had to give its cache back {count(len(forced), 'time')} to serve a request"
    ends = (release.position + len(release.events) for release in forced)
    position = max(ends, key=lambda end: history.reserved[end] - history.allocated[end])
    stranded_bytes = history.reserved[position] - history.allocated[position]
    pins = find_stranded(history.layout_before(position), origins)[:_LINES_SHOWN]
    if stranded_bytes < FRAGMENTED_SHARE * workload.capacity or not pins:
        return f"{summary}, so the run is close to its limit of about {format_size(workload.capacity)}."
    cure = find_cure(replayer, workload.capacity)
    return Finding(
        cause="fragmentation",
        where="cuda",
        bytes=stranded_bytes,
        location=pins[0].origin.location,
        summary=f"{summary}, and {format_size(stranded_bytes)} stayed reserved in partly used segments.",
        evidence=[*map(str, pins), *cure.evidence],
        fix=cure.fix,
    )
